"""What every kind of runner is: something that takes steps, and can be watched and held."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hotlap.data import sources
from hotlap.generation.tally import Tally
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.machine import devices, memory
from hotlap.machine.timers import Timer
from hotlap.recipe import Mode
from hotlap.runners.confinement import Confinement
from hotlap.runners.token_counts import TokenCounts
from hotlap.workload import Origin

# A step begins with this phase, and has it only once.
STEP_START = "data"
# In a script: each wait for a batch, which counts as data; and what is no part of any step.
LOADING, VALIDATION = "loading", "validation"
# With several ranks: the end of the backward phase, once this rank's own gradients are done.
WAITING = "waiting"


class OutOfSteps(Exception):
    """The user's loop ended in the middle of a pass."""


@dataclass
class Steps:
    """Consecutive whole steps, loading included."""

    seconds: float = 0.0
    samples: int = 0
    # How many numbers the inputs held, which varies where texts or images differ in size.
    values: int = 0
    waited: float = 0.0
    each: list[float] = field(default_factory=list)
    # Seconds in each phase over all these steps; empty where the phases were not timed.
    phases: dict[str, float] = field(default_factory=dict)
    losses: list[torch.Tensor] = field(default_factory=list)
    page_faults: int = 0
    kernel_seconds: float = 0.0
    # Between or within these steps, and left out of `seconds`.
    validation_seconds: float = 0.0
    # Of text: the real tokens, and all positions with the padding.
    tokens: int = 0
    positions: int = 0
    # Of a generation: its new tokens, and how many rounds it took to make them.
    new_tokens: float = 0
    rounds: float = 0
    # Where these steps stand for the mean of a job that fills a cache: what they would take in its
    # first epoch and in a later one, and how many of their samples the cache would have room for.
    first_epoch_seconds: float = 0.0
    later_epoch_seconds: float = 0.0
    cached_samples: float = 0.0

    def extend(self, more: "Steps") -> None:
        for name, value in vars(more).items():
            if name != "phases":
                setattr(self, name, getattr(self, name) + value)
        for phase, seconds in more.phases.items():
            self.phases[phase] = self.phases.get(phase, 0.0) + seconds


def _unobserved(_: object) -> None:
    pass


class Stepper:
    mode: Mode
    model: nn.Module
    device: torch.device
    data: Iterable[Any] | None
    origin: Origin
    settings: Settings
    situation: Situation
    timer: Timer
    # Of a script: how many steps it takes, once it has been seen to end.
    length: int | None = None
    # What applying the recipe took before the first step.
    setup_seconds = 0.0
    # Whether a step has been seen to be a generation.
    generates = False

    def __init__(self) -> None:
        self._on_phase: Callable[[str], None] = _unobserved
        self._on_loss: Callable[[torch.Tensor], None] = _unobserved
        self._token_counts = TokenCounts()
        self._before_step: Callable[[], None] = lambda: None
        self._tally = Tally()
        # Of a workload whose step is a loop: the new tokens of a sample, and the rounds of a step.
        self._own_loop = Tally()

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        raise NotImplementedError

    @property
    def is_observed(self) -> bool:
        return self._on_phase is not _unobserved

    def begin_phase(self, phase: str) -> None:
        self._on_phase(phase)

    @contextmanager
    def observed(
        self,
        on_phase: Callable[[str], None],
        on_loss: Callable[[torch.Tensor], None] = _unobserved,
    ) -> Iterator[None]:
        """Within the block, report each phase as it begins, and the loss before its backward."""
        self._on_phase, self._on_loss = on_phase, on_loss
        try:
            yield
        finally:
            self._on_phase = self._on_loss = _unobserved

    @contextmanager
    def before_steps(self, call: Callable[[], None]) -> Iterator[None]:
        before, self._before_step = self._before_step, call
        try:
            yield
        finally:
            self._before_step = before

    def note_own_loop(self, tokens: float, rounds: int) -> None:
        """Following a workload's calls takes time, so one step's counts stand for every step's."""
        self._own_loop, self.generates = Tally(tokens, rounds), True

    def advance(self, count: int, phases: bool | None = None) -> Steps:
        """Run whole steps, and stop at a step boundary.

        By default the phases are timed only where that can't change the step's time.
        """
        tally = self._tally = Tally()
        with tally.counting() if self.mode == "infer" else nullcontext():
            steps = self._advance_in_phases(count, phases)
        steps.new_tokens = tally.tokens or self._own_loop.tokens * steps.samples
        steps.rounds = tally.rounds or self._own_loop.rounds * len(steps.each)
        self.generates |= steps.new_tokens > 0
        # An observer would take the counting for the job's own work.
        if not (self.is_observed or self.generates):
            steps.tokens, steps.positions = self._token_counts.totals(steps.samples)
        self._token_counts = TokenCounts()
        return steps

    def _advance_in_phases(self, count: int, phases: bool | None) -> Steps:
        if phases is None:
            phases = self.timer.is_free and not self.is_observed
        if not phases:
            return self._advance(count)
        names: list[str] = []
        stamps: list[Any] = []
        stamp = self.timer.stamp

        def note(phase: str) -> None:
            names.append(phase)
            stamps.append(stamp())

        with self.observed(note):
            steps = self._advance(count)
        moments = self.timer.seconds(stamps)
        for name, start, end in zip(names, moments, moments[1:], strict=False):
            if name != VALIDATION:
                phase = STEP_START if name == LOADING else name
                steps.phases[phase] = steps.phases.get(phase, 0.0) + end - start
        return steps

    def counted_step(self, counting: AbstractContextManager[Any]) -> float:
        """One step with `counting` around its work. Returns its rounds, if it generates."""
        raise NotImplementedError

    def counted_steps(self) -> int:
        """How many steps that takes, where some of the models are not called in every one."""
        return 1

    def is_settled(self) -> bool:
        """False while `cycle` may still turn out to be longer."""
        return True

    def ready_to_count(self) -> None:
        """Make sure that `counted_step` gets a usual batch, not an epoch's short last one."""

    def make_room(self, count: int) -> int:
        """How many of these steps can be taken next without a break. `model` may be a new one."""
        return count

    def unbroken(self) -> AbstractContextManager[None]:
        """Within the block, running out of steps raises OutOfSteps instead of starting again."""
        return nullcontext()

    def longest_block(self) -> float:
        return math.inf

    def epoch_steps(self) -> int | None:
        return None if self.data is None else sources.epoch_length(self.data)

    def epochs_begun(self) -> int:
        raise NotImplementedError

    def given_data(self) -> Iterable[Any] | None:
        """`data` as the user made it, before any knob."""
        raise NotImplementedError

    def confinement(self) -> Confinement | None:
        """Of the training data, if the runner was made to confine it and that could be done."""
        return None

    def batches_in_hand(self) -> int:
        """How many batches the loop has fetched for later steps."""
        return 0

    def cycle(self) -> int:
        """After how many steps their pattern repeats, where they are uneven."""
        return 1

    def queue_depth(self) -> int:
        return 0 if self.data is None else sources.queue_depth(self.data)

    def _take_step(self, steps: Steps) -> bool:
        """Add its samples, its wait for data and any validation to `steps`. False at the end."""
        raise NotImplementedError

    def _advance(self, count: int) -> Steps:
        steps, clock, self._token_counts = Steps(), time.perf_counter, TokenCounts()
        # A training loop lets the device run behind; an inference is done when its output is.
        wait_each = self.mode == "infer" and self.device.type != "cpu"
        devices.synchronize(self.device)
        faults, kernel_seconds = memory.kernel_costs()
        start = last = clock()
        for _ in range(count):
            self._before_step()
            self._on_phase(STEP_START)
            if not self._take_step(steps):
                break
            if wait_each:
                devices.synchronize(self.device)
            before, last = last, clock() - steps.validation_seconds
            steps.each.append(last - before)
        self._on_phase("other")
        devices.synchronize(self.device)
        steps.seconds = clock() - steps.validation_seconds - start
        faults_now, kernel_now = memory.kernel_costs()
        steps.page_faults, steps.kernel_seconds = faults_now - faults, kernel_now - kernel_seconds
        return steps
