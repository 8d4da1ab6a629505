"""The one training step and inference step, for trials and for real use alike."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from hotlap.basics.defaults import TOLERANCE
from hotlap.data import batches, sources
from hotlap.data.tokens import possible_text
from hotlap.errors import BadInput, Unavailable
from hotlap.generation.tally import Tally
from hotlap.knobs import registry
from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.machine.timers import timer_for
from hotlap.pytorch.calls import evaluating
from hotlap.pytorch.tensors import count_values, holds_any
from hotlap.recipe import Mode, Value
from hotlap.runners.blame import note_place
from hotlap.runners.calibration import training_samples
from hotlap.runners.confinement import Confinement
from hotlap.runners.stepper import Steps
from hotlap.runners.workload_calls import WorkloadCalls, requires
from hotlap.workload import Workload, move_to


class Runner(WorkloadCalls):
    """A workload with a recipe applied. It changes the workload's model, and the process."""

    def __init__(
        self,
        workload: Workload,
        recipe: Mapping[str, Value],
        mode: Mode,
        scratch: Path,
        matching_draws: bool = False,
        tolerance: float = TOLERANCE,
        is_real: bool = False,
    ) -> None:
        super().__init__(workload, mode)
        self.origin = workload._origin
        self.data: Iterable[Any] = sources.as_batches(workload.data, shuffle=mode == "train")
        self._given_data, self._epochs_begun = self.data, 0
        self._materialize_lazy_modules()
        self.optimizer = _make_optimizer(workload) if mode == "train" else None
        self.needs_closure = requires(getattr(self.optimizer, "step", None), "closure")

        self.situation = Situation.of_machine(mode, self.device).with_workload(
            self.model, self.data, self.optimizer
        )
        if reason := registry.why_unavailable(recipe, self.situation):
            raise Unavailable(reason)
        if "device" in recipe:
            move_to(workload, torch.device(str(recipe["device"])))
            self.device = devices.device_of(self.model)

        if self.situation.is_onnx_file and recipe.get("engine", "torch") == "torch":
            recipe = {**recipe, "engine": "onnxruntime"}

        self.context = Context(mode, self.device, scratch, matching_draws, tolerance=tolerance)
        self.context.is_real = is_real
        self.context.training_samples = partial(training_samples, self)
        self.settings = Settings(recipe, self.context)
        self.data = self.settings.on_loader(self.data)  # first, since it may still refuse
        if mode == "infer":
            self.model.eval()
        elif not self.model.training:
            self.model.train()
        self.settings.on_process()
        self.settings.on_model(self.model)
        if self.optimizer:
            self.settings.on_optimizer(self.optimizer)
        self.timer = timer_for(self.device)
        self.train_through(self.loss)
        # With several ranks: this rank's share of the step's samples.
        self.loss_weight = 1.0
        self._keeps_losses = False
        self._confinement: Confinement | None = None
        self._stream: Iterator[Any] = self._own_batches()

    def train_through(self, loss: Callable[[Any], torch.Tensor]) -> None:
        """From now on a training step gets its loss from `loss(batch)`."""
        self._training_loss, workload = loss, self.workload
        if self.optimizer:
            step = partial(self._train, optimizer=self.optimizer)
            parts = [self.model, workload.loss, workload.step]
            self._tuned_step = self.settings.around_step(step, self.optimizer, parts)

    def next_batch(self) -> Any:
        return next(self._stream)

    def take_batches_from(self, stream: Iterator[Any]) -> None:
        """Train on these from now on. `advance` then gives the losses, and stops at their end."""
        self._stream, self._keeps_losses = stream, True
        if isinstance(self.data, DataLoader):
            self.data._iterator = None  # its persistent workers would sit idle

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.optimizer] if self.optimizer else []

    def epochs_begun(self) -> int:
        return self._epochs_begun

    def given_data(self) -> Iterable[Any]:
        return self._given_data

    def confine(self) -> None:
        """Before the first step."""
        self._confinement = Confinement()

    def confinement(self) -> Confinement | None:
        return self._confinement if self._confinement and self._confinement.is_in_place else None

    def ready_to_count(self) -> None:
        self._counted = max(self.next_batch(), self.next_batch(), key=self.count_samples)

    def counted_step(self, counting: AbstractContextManager[Any]) -> float:
        tally = Tally()
        with counting, tally.counting():
            self.step(self._counted)
        return tally.rounds or self._own_loop.rounds

    def _take_step(self, steps: Steps) -> bool:
        asked = time.perf_counter()
        if (batch := next(self._stream, None)) is None:
            return False
        steps.waited += time.perf_counter() - asked
        if self._keeps_losses:
            steps.losses.append(self.step(batch))
        else:
            self.step(batch)
        steps.samples += (samples := self.count_samples(batch))
        steps.values += count_values(batch)
        if not self._keeps_losses:  # an epoch's time would include the counting
            self._token_counts.note([possible_text(batch)], samples)
        return True

    def step(self, batch: Any) -> Any:
        """One update, giving the loss; or one inference, giving the output."""
        self._on_phase("transfer")
        batch = self.transfer(batch)
        try:
            if not self.optimizer:
                self._on_phase("forward")
                with torch.inference_mode():
                    result = self.infer(batch)
            elif self.is_observed:
                result = self._train(batch, self.optimizer)
            else:
                result = self._tuned_step(batch)
        except Exception as error:
            note_place(error, self.workload)
            raise
        self._on_phase("other")
        return result

    def _train(self, batch: Any, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        scaler = self.context.scaler

        def gradients() -> Any:
            self._on_phase("optimizer")
            optimizer.zero_grad()
            self._on_phase("forward")
            loss = self._training_loss(batch)
            self._on_phase("backward")
            self._on_loss(loss)
            scaler.scale(loss if self.loss_weight == 1 else loss * self.loss_weight).backward()
            self._on_phase("optimizer")
            return loss.detach()

        loss: Any
        with torch.enable_grad():
            if self.needs_closure:
                loss = optimizer.step(gradients)
            else:
                loss = gradients()
                scaler.step(optimizer)
                scaler.update()
        return loss

    def _own_batches(self) -> Iterator[Any]:
        def count_epoch() -> None:
            self._epochs_begun += 1

        data = self._confinement.of(self.data) if self._confinement else self.data
        stream = sources.endless(data, count_epoch)
        first = next(stream)
        size = getattr(self.data, "batch_size", None)
        if size and sources.epoch_length(self.data) != 1:
            self.count_samples = batches.sample_counter(first, size)
        yield first
        del first
        yield from stream

    def _materialize_lazy_modules(self) -> None:
        if any(nn.parameter.is_lazy(parameter) for parameter in self.model.parameters()):
            batch = batches.to_device(next(sources.endless(self.data)), self.device)
            with torch.no_grad(), evaluating(self.model):
                self.loss(batch) if self.workload.step else self.forward(batch)


def _make_optimizer(workload: Workload) -> torch.optim.Optimizer:
    if isinstance(workload.optimizer, torch.optim.Optimizer):
        if not holds_any(workload.optimizer, workload.model.parameters()):
            raise BadInput("the optimizer holds none of the model's parameters")
        return workload.optimizer
    trainable = [parameter for parameter in workload.model.parameters() if parameter.requires_grad]
    if not trainable:
        raise BadInput("the model has no parameters to train. Did you mean --mode infer?")
    optimizer = (workload.optimizer or torch.optim.Adam)(trainable)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise BadInput(f"the optimizer function returned {type(optimizer).__name__}")
    return optimizer
