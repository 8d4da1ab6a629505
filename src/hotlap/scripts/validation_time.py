"""What a script's validation takes, seen by ending its epochs early. That spoils the process."""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hotlap.data.sources import epoch_length, queue_depth
from hotlap.runners.confinement import choosing
from hotlap.runners.stepper import VALIDATION, OutOfSteps
from hotlap.scripts.feed import Source
from hotlap.scripts.script_runner import ScriptRunner

_TIMED_BATCHES, _MOST_STEPS = 4, 64


class Validation(NamedTuple):
    """Seconds after the first epoch, and after each later one."""

    first: float
    later: float


def time_validation(runner: ScriptRunner, epochs: int) -> Validation | None:
    """None where its epochs can't be cut short. The runner must confine its loaders."""
    watch = _Watch(runner)
    runner.finder.confine, runner.on_batch = watch.shortened, watch.note_batch
    found: list[float] = []
    with runner.unbroken(), runner.observed(watch.note_phase):
        try:
            runner.advance(1)
            watch.take()  # the first step's fetches look like validation
            for _ in range(_MOST_STEPS):
                begun = runner.epochs_begun()
                if confinement := runner.finder.feed.training_confinement:
                    confinement.most_batches = runner.finder.feed.batches_in_a_step * runner.cycle()
                runner.advance(1)
                if runner.epochs_begun() > begun:
                    found.append(watch.take())
                if len(found) == epochs:
                    break
        except OutOfSteps:
            found.append(watch.take())
    return Validation(found[0], found[-1]) if found else None


class _Watch:
    def __init__(self, runner: ScriptRunner) -> None:
        self._runner = runner
        self._seconds = 0.0
        self._since: float | None = None
        # For each pass over other data than the training set: its length, and when batches came.
        self._passes: list[tuple[int, list[float]]] = []

    def shortened(self, source: Source) -> Any:
        if source.trains or not self._runner.finder.steps:
            return source.confinement.of(source.loader)
        self._passes.append((epoch_length(source.loader) or 0, []))
        count = _TIMED_BATCHES + 2 * queue_depth(source.loader)
        return choosing(source.loader, partial(_first, count))

    def note_batch(self, _: object) -> None:
        if self._since is not None and self._passes:
            self._passes[-1][1].append(time.perf_counter())

    def note_phase(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds += 0.0 if self._since is None else now - self._since
        self._since = now if phase == VALIDATION else None

    def take(self) -> float:
        """The seconds so far, with those that the batches that were left out would have taken."""
        self.note_phase("other")
        seconds, passes, self._seconds, self._passes = self._seconds, self._passes, 0.0, []
        for length, moments in passes:
            steady = moments[1:]  # the first call in evaluation mode is slow
            with suppress(ZeroDivisionError, IndexError):
                each = (steady[-1] - steady[0]) / (len(steady) - 1)
                seconds += max(0, length - len(moments)) * each
        return seconds


def _first(count: int, order: Iterable[Any]) -> Iterator[Any]:
    return itertools.islice(order, count)
