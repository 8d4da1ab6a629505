"""Watching one step: its outputs, its gradients and the weights that it leaves."""

import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotlap.generation import hooks
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import calling, get_call
from hotlap.pytorch.tensors import map_tensors, snapshot, tensors_in
from hotlap.runners.runner import Runner
from hotlap.workload import Workload

Named = dict[str, torch.Tensor]


@dataclass
class Observed:
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: Named = field(default_factory=dict)
    loss: float | None = None
    drew_random: bool = False
    seconds: float = 0.0  # without the time spent watching


def observe(
    runner: Runner, batch: Any, seed: int, update_with: Named | None = None, gradients: bool = True
) -> Observed:
    """Run one seeded step. The optimizer gets the gradients `update_with` instead of its own."""
    seen, inner = Observed(), get_call(runner.model)
    phases: list[str] = []
    generations: list[hooks.Generation] = []

    def untimed(work: Callable[[], None]) -> None:
        devices.synchronize(runner.device)
        start = time.perf_counter()
        work()
        seen.seconds -= time.perf_counter() - start

    def watched_call(*args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        # A closure may run the model again, and a generation is checked by its text.
        if "backward" not in phases and not hooks.is_generating():
            untimed(lambda: seen.outputs.extend(tensors_in(snapshot(output))))
        return output

    def take_gradients() -> None:
        scale = runner.context.scaler.get_scale()
        for name, parameter in runner.model.named_parameters():
            if parameter.grad is not None:
                seen.gradients[name] = parameter.grad.detach().to_dense().cpu() / scale
                if update_with and name in update_with and not parameter.grad.is_sparse:
                    parameter.grad.copy_(update_with[name] * scale)

    def on_phase(phase: str) -> None:
        if gradients and phases[-1:] == ["backward"] and phases.count("backward") == 1:
            untimed(take_gradients)
        phases.append(phase)

    def on_generation(generation: hooks.Generation, run: Callable[[], Any]) -> Any:
        generations.append(generation)
        return run()

    runner.model.zero_grad()  # a weight that no optimizer holds has gathered every earlier step's
    batch = map_tensors(torch.clone, batch)  # the model may change its input in place
    with (
        runner.observed(on_phase),
        seeded(seed),
        calling(runner.model, watched_call),
        hooks.observing(on_generation),
    ):
        before, start = devices.rng_state(runner.device), time.perf_counter()
        result = runner.step(batch)
        devices.synchronize(runner.device)
        seen.seconds += time.perf_counter() - start
        seen.drew_random = devices.rng_state(runner.device) != before
    if runner.mode == "train":
        seen.loss = float(result)
    if runner.workload.step and not (seen.outputs or generations):
        seen.outputs.extend(tensors_in(snapshot(result)))
    return seen


def twin_of(runner: Runner, scratch: Path, float64: bool = False) -> Runner:
    """A copy of the model without its recipe, and with an optimizer that changes nothing."""
    workload = runner.workload
    model, loss = copy.deepcopy((workload.model, workload.loss))
    if float64:
        model, loss = model.double(), loss.double() if isinstance(loss, nn.Module) else loss
    twin = Workload(model, [], loss, partial(torch.optim.SGD, lr=0.0), step=workload.step)
    return Runner(twin, {}, runner.mode, scratch)


def weights_of(model: nn.Module) -> Named:
    """Parameters and buffers, those that the state_dict leaves out included."""
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.detach() for name, tensor in named}


def set_weights(model: nn.Module, weights: Named) -> None:
    """In place, so that each tensor keeps its layout and whatever refers to it."""
    for name, tensor in weights_of(model).items():
        if name in weights and weights[name].shape == tensor.shape and not tensor.is_inference():
            tensor.copy_(weights[name])
