"""Watching one step: its outputs, its gradients and the weights that it leaves."""

import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
from hotlap.trials.sketches import Keep, whole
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
    runner: Runner,
    batch: Any,
    seed: int,
    update_with: Named | None = None,
    gradients: bool = True,
    keep: Keep = whole,
    on_gradients: Callable[[Named], None] | None = None,
) -> Observed:
    """Run one seeded step. The optimizer gets the gradients `update_with` instead of its own.

    `on_gradients` is lent its own, whole.
    """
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
        own = {n: p.grad.detach() for n, p in runner.model.named_parameters() if p.grad is not None}
        unscaled = own if scale == 1 else {name: each.cpu() / scale for name, each in own.items()}
        if on_gradients:
            on_gradients(unscaled)
        for name, gradient in own.items():
            seen.gradients[name] = keep(unscaled[name].to_dense())
            if update_with and name in update_with and not gradient.is_sparse:
                given = update_with[name].to_dense()
                gradient.copy_(given if scale == 1 else given * scale)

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


def observe_gradients_once(twin: Runner, batch: Any, keep: Keep) -> Observed:
    """A twin's step, in which each gradient is let go as soon as it is complete."""
    kept: Named = {}

    def take(name: str, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        kept[name], parameter.grad = keep(parameter.grad.to_dense()) + kept.get(name, 0), None

    for name, parameter in twin.model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(partial(take, name))
    return replace(observe(twin, batch, seed=0, gradients=False), gradients=kept)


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
