"""The user's own loop as a runner. It and its driver are greenlets that take turns in one thread,
so the profiler, autocast and every other thread-local setting see both alike."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from hotlap.data import sources
from hotlap.knobs.situation import Situation
from hotlap.machine.timers import timer_for
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.places import callers
from hotlap.runners.confinement import Confinement
from hotlap.runners.stepper import OutOfSteps, Stepper, Steps
from hotlap.scripts.applier import Applier
from hotlap.scripts.listener import Ended
from hotlap.scripts.step_finder import StepFinder


class Models(nn.ModuleDict):
    """Several roots as one. Their modes are the script's business."""

    def train(self, mode: bool = True) -> Any:
        return self


class HeldLoop(Stepper):
    finder: StepFinder
    # The loop's greenlet, and that of whoever asks for steps.
    _loop: greenlet
    _driver: greenlet

    def __init__(self, applier: Applier) -> None:
        super().__init__()
        self.applier, self.mode = applier, applier.context.mode
        self.on_call: Callable[..., Any] | None = None
        self.on_batch: Callable[[Any], None] | None = None

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self.finder.used_optimizers

    def refresh(self) -> None:
        """Take in what the loop has shown of itself so far."""
        roots = dict(self.finder.roots)
        if list(roots.values()) != getattr(self, "_roots", None):
            self._roots = list(roots.values())
            self.model = self._roots[0] if len(roots) == 1 else holding(roots)
        device = self.applier.context.device
        if device != getattr(self, "device", None):  # the first model may be one on the CPU
            self.device, self.timer = device, timer_for(device)
        self.settings = self.applier.settings
        self.data = source.loader if (source := self.finder.feed.training) else None

    @property
    def situation(self) -> Situation:  # type: ignore[override]
        found = self.applier.situation(self.model, self.data, next(iter(self.optimizers), None))
        own = frozenset(self.applier.scripts_own)
        return dataclasses.replace(found, scripts_own=own, optimizers=len(self.optimizers))

    def advance(self, count: int, phases: bool | None = None) -> Steps:
        steps = super().advance(count, phases)
        self.refresh()
        return steps

    def ready_to_count(self) -> None:
        epoch = self.epoch_steps()
        if epoch and epoch > 1 and (self.finder.steps + 1) % epoch == 0:
            self.advance(1)

    def counted_steps(self) -> int:
        return 1 if self.mode == "train" else min(self.cycle(), self.length or self.cycle())

    def counted_step(self, counting: AbstractContextManager[Any]) -> float:
        if self.mode == "train":
            with counting:
                return self.advance(1).rounds
        # The loop may be held inside inference mode, whose end would undo an outer mode.
        self.finder.around_models = counting
        try:
            return self.advance(self.counted_steps()).rounds / self.counted_steps()
        finally:
            self.finder.around_models = nullcontext()

    def epoch_steps(self) -> int | None:
        batches = None if self.data is None else sources.epoch_length(self.data)
        return batches and -(-batches // self.finder.feed.batches_in_a_step)

    def epochs_begun(self) -> int:
        return self.finder.feed.training_starts

    def given_data(self) -> Any:
        return source.given if (source := self.finder.feed.training) else None

    def confinement(self) -> Confinement | None:
        return self.finder.feed.training_confinement

    def batches_in_hand(self) -> int:
        return len(source.sizes) if (source := self.finder.feed.training) else 0

    def frames(self) -> list[FrameType]:
        """The stack of the loop where it is held, from the outermost frame in."""
        return list(callers(self._loop.gr_frame))[::-1]

    def cycle(self) -> int:
        own = self.finder.updates.cycle if self.mode == "train" else self.finder.rhythm.cycle
        return max(own, self.applier.context.steps_in_a_burst)

    def queue_depth(self) -> int:
        burst = self.applier.context.steps_in_a_burst
        return burst if burst > 1 else super().queue_depth()

    def is_settled(self) -> bool:
        return not self.finder.rhythm.awaits_a_return(self.finder.steps)

    def _take_step(self, steps: Steps) -> bool:
        self._on_phase(self.finder.clock.phase)
        step = self._resume()
        if step is None:
            raise OutOfSteps
        steps.samples += step.samples
        steps.values += step.values
        self._tally.tokens += step.made.rows * step.made.rounds
        self._tally.rounds += step.made.rounds
        self._token_counts.note(step.texts, step.samples)
        steps.waited += step.waited
        steps.validation_seconds += step.validation_seconds
        return True

    def _resume(self) -> Any:
        """Let the loop run until it is held again. None if it has ended."""
        self._driver = getcurrent()
        return self._loop.switch()

    def _hold(self, message: object) -> None:
        self._loop = getcurrent()
        with ExitStack() as plain:
            if torch.is_inference_mode_enabled():
                plain.enter_context(torch.inference_mode(False))
            if torch.is_autocast_enabled(kind := self.applier.context.device.type):
                plain.enter_context(torch.autocast(kind, enabled=False))
            self.finder.busy(self._driver.switch, message)

    # What the finder tells its listener, in the loop's greenlet.

    def began(self) -> None:
        self._hold(True)

    def ended(self, step: Ended) -> None:
        self._hold(step)

    def phase(self, name: str) -> None:
        self._on_phase(name)

    def fetched(self, batch: Any) -> None:
        if self.on_batch:
            self.on_batch(batch)

    def called(self, module: nn.Module, args: Any, kwargs: Any, call: Forward) -> Any:
        return self.on_call(module, args, kwargs, call) if self.on_call else call()

    def loss(self, loss: torch.Tensor) -> None:
        self._on_loss(loss)


def holding(roots: dict[str, nn.Module]) -> Models:
    models = Models()
    models._modules.update(roots)  # a root may be named `train` or `keys`, which setattr refuses
    return models
