"""A few of a script's steps as a workload, so that variants are checked as any workload's are.

A recorded step holds what went into each model and the gradients that came back to its outputs.
Those give the script's loss to first order, without needing any of the script's own code.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hotlap.errors import Rejected
from hotlap.machine import devices
from hotlap.pytorch.calls import Forward, autocast_dtype
from hotlap.pytorch.tensors import holds_any, map_tensors, snapshot, tensors_in
from hotlap.runners.runner import Runner
from hotlap.scripts.held_loop import HeldLoop, Models
from hotlap.workload import Workload

# Of a step that calls its models in a loop.
_MOST_CALLS = 8


@dataclass
class ModelCall:
    args: Any
    kwargs: Any
    # Of each tensor in those. Some must stay on the CPU, such as the lengths of sequences.
    devices: list[torch.device]
    path: str
    with_grad: bool
    autocast: torch.dtype | None
    # By the position of each output that got one.
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass
class RecordedStep:
    calls: list[ModelCall] = field(default_factory=list)
    # What makes the first-order loss equal the real one at the recorded outputs.
    offset: float = 0.0

    def to(self, device: torch.device) -> "RecordedStep":
        """Each tensor goes back where it was when its call is replayed."""
        return self


def model_call(runner: HeldLoop, module: nn.Module, args: Any, kwargs: Any) -> ModelCall:
    """A call that is about to be made."""
    kind = runner.device.type
    autocast = autocast_dtype(kind)
    places = [tensor.device for tensor in tensors_in((args, kwargs))]
    with torch.inference_mode(False):
        args, kwargs = copy.deepcopy(snapshot((args, kwargs)))
    path = _path_of(module, runner)
    return ModelCall(args, kwargs, places, path, torch.is_grad_enabled(), autocast)


def replayed(call: ModelCall, roots: Mapping[str, Any]) -> Any:
    """The output of the same call now."""
    root, _, path = call.path.partition(".")
    if root not in roots:
        raise Rejected(f"it never calls {root}, as the baseline does")
    module = roots[root].get_submodule(path)
    args, kwargs = _inputs_of(call)
    kind = devices.device_of(module).type
    with (
        torch.set_grad_enabled(call.with_grad and torch.is_grad_enabled()),
        torch.autocast(kind, call.autocast) if call.autocast else nullcontext(),
    ):
        # As it was recorded, which is past any `__call__` of the model's own.
        return nn.Module.__call__(module, *args, **kwargs)


def record_step(runner: HeldLoop, advance: Callable[[], object]) -> RecordedStep:
    step, losses = RecordedStep(), list[float]()
    outputs: list[list[torch.Tensor]] = []

    def keep(call: ModelCall, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            call.gradients[index] = call.gradients.get(index, 0) + snapshot(gradient).float()

    def on_call(module: nn.Module, args: Any, kwargs: Any, run: Forward) -> Any:
        path = _path_of(module, runner)
        # Replay has one backward pass, so accumulated batches would all be in memory at once.
        is_enough = len(step.calls) >= _MOST_CALLS or (losses and len(runner.optimizers) < 2)
        if is_enough and any(call.path == path for call in step.calls):
            return run()
        call = model_call(runner, module, args, kwargs)
        output = run()
        step.calls.append(call)
        outputs.append(list(tensors_in(snapshot(output))) if runner.mode == "train" else [])
        for index, tensor in enumerate(tensors_in(output)):
            if tensor.requires_grad:
                tensor.register_hook(partial(keep, call, index))
        return output

    runner.on_call = on_call
    try:
        with runner.observed(
            lambda _: None, lambda loss: losses.append(float(loss.detach().sum()))
        ):
            advance()
    finally:
        runner.on_call = None
    scale = runner.finder.scaler.get_scale() if runner.finder.scaler else 1.0
    step.offset = sum(losses if len(runner.optimizers) > 1 else losses[:1]) / scale
    for call, seen in zip(step.calls, outputs, strict=True):
        call.gradients = {i: (g / scale).nan_to_num(0, 0, 0) for i, g in call.gradients.items()}
        step.offset -= sum(float(_weighted(seen[i], g)) for i, g in call.gradients.items())
    return step


def replaying(runner: HeldLoop, steps: Sequence[RecordedStep], scratch: Path) -> Runner:
    """It shares the script's models and optimizers, and so whatever the recipe did to them."""
    model = _Replay()
    model._modules.update(runner.finder.roots)
    optimizers = [each for each in runner.optimizers if holds_any(each, model.parameters())]
    optimizer: Any = partial(torch.optim.SGD, lr=0.0)  # the script updates its weights by hand
    if optimizers:
        optimizer = optimizers[0] if len(optimizers) == 1 else _Together(optimizers)
    workload = Workload(model, list(steps), optimizer=optimizer, step=_first_order_loss)
    replay = Runner(workload, {}, runner.mode, scratch)
    if runner.finder.scaling and (scaler := runner.finder.scaling.scaler):
        replay.context.scaler = scaler
    return replay


class _Replay(Models):
    def forward(self, step: RecordedStep) -> list[list[torch.Tensor]]:
        return [list(tensors_in(replayed(call, self._modules))) for call in step.calls]


def _inputs_of(call: ModelCall) -> Any:
    places = iter(call.devices)
    return copy.deepcopy(
        map_tensors(lambda t: t.detach().to(next(places)), (call.args, call.kwargs))
    )


def _first_order_loss(model: nn.Module, step: RecordedStep) -> Any:
    outputs = model(step)
    if not torch.is_grad_enabled():
        return outputs
    terms = [
        _weighted(found[index], gradient)
        for call, found in zip(step.calls, outputs, strict=True)
        for index, gradient in call.gradients.items()
    ]
    return step.offset + sum(terms, torch.zeros((), requires_grad=True))


def _weighted(output: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A masked logit may be infinite, where its gradient is zero."""
    gradient = gradient.to(output.device)
    return (output.masked_fill(gradient == 0, 0) * gradient).sum()


def _path_of(module: nn.Module, runner: HeldLoop) -> str:
    return next(
        f"{name}.{path}"
        for name, root in runner.finder.roots.items()
        for path, part in root.named_modules()
        if part is module
    )


class _Together(Optimizer):
    """Several optimizers as one."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts
        self.param_groups = [group for part in parts for group in part.param_groups]
        self.state = {key: value for part in parts for key, value in part.state.items()}  # type: ignore[assignment]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self._parts:
            part.zero_grad(set_to_none)

    def step(self, closure: Any = None) -> Any:
        for part in self._parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self._parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self._parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)
