"""A whole training step as one graph: forward, loss, backward and the optimizer's update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from hotlap.data.batches import Call
from hotlap.graphs.capture import Capture, Results
from hotlap.graphs.replayer import Attempt, Replayer, Tally
from hotlap.machine import cuda_graphs
from hotlap.pytorch.calls import Forward


class WholeStep(Replayer):
    """Replays `step(batch)`, which updates with a fused optimizer and returns the loss."""

    def __init__(
        self,
        step: Forward,
        optimizer: Optimizer,
        roots: Sequence[object],
        device: torch.device,
        tally: Tally,
    ) -> None:
        super().__init__(step, [optimizer, *roots], device, tally)
        self._optimizer = optimizer
        # For each group: its learning rate on the device, and the number that is in it.
        self._rates: dict[int, tuple[torch.Tensor, float]] = {}
        vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.tally.blocker:
            return self.plain(*args, **kwargs)
        with self._capturable():
            return super().__call__(*args, **kwargs)

    def capture(self, call: Call, attempt: Attempt) -> Capture:
        weights = [each for group in self._optimizer.param_groups for each in group["params"]]
        return _StepCapture(self.plain, weights, call, attempt.written, self.device)

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """Only during the step, so that schedulers and checkpoints see the optimizer's own."""
        groups, own = self._optimizer.param_groups, list[dict[str, Any]]()
        for index, group in enumerate(groups):
            own.append({key: group[key] for key in ("lr", "capturable") if key in group})
            if not (torch.is_tensor(group["lr"]) and group["lr"].device == self.device):
                group["lr"] = self._rate_on_device(index, float(group["lr"]))
            if "capturable" in group:
                group["capturable"] = True
        try:
            yield
        finally:
            for group, settings in zip(groups, own, strict=True):
                group.update(settings)

    def _rate_on_device(self, index: int, rate: float) -> torch.Tensor:
        tensor, held = self._rates.get(index) or (
            torch.zeros((), dtype=torch.float32, device=self.device),
            0.0,
        )
        self._rates[index] = (tensor if held == rate else tensor.fill_(rate), rate)
        return tensor


class _StepCapture(Capture):
    def __init__(
        self,
        step: Forward,
        weights: list[torch.Tensor],
        call: Call,
        written: list[torch.Tensor],
        device: torch.device,
    ) -> None:
        super().__init__(call, written, device)
        self._step, self._weights = step, weights
        self.rehearse()
        for weight in weights:  # so that the graph makes its own
            weight.grad = None
        self._graph = cuda_graphs.Graph(lambda: step(*self.call.args), device)
        self._gradients = [weight.grad for weight in weights]

    def run(self, call: Call) -> torch.Tensor:
        self.fill(call)
        self._graph.replay()
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            if weight.grad is not gradient:  # since a step that wasn't replayed
                weight.grad = gradient
        loss: torch.Tensor = self._graph.result
        return loss.clone()

    def plain_results(self) -> Results:
        loss = self._step(*self.call.args)
        return {"losses": [loss], "gradients": [weight.grad for weight in self._weights]}

    def replayed_results(self) -> Results:
        self._graph.replay()
        return {"losses": [self._graph.result], "gradients": self._gradients}
