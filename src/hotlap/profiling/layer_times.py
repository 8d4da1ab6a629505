"""The layer pass: each call's own time, summed over any number of steps in flat memory."""

import copy
import random
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.recorder import PHASE, Recorder
from hotlap.profiling.sites import Site
from hotlap.runners.stepper import STEP_START, Stepper, Steps

# Means use every step; spreads use a random sample of this many.
_SAMPLED_STEPS = 100


class LayerTimes:
    def __init__(self, runner: Stepper, sites: list[Site], tree: CallTree) -> None:
        self._runner, self._tree, self._timer = runner, tree, runner.timer
        self._sites, self._model = sites, sites[0].module
        self._recorder = Recorder(runner, sites, self._timer.stamp)
        self._sums = np.zeros(0)
        self._sample: list[NDArray[np.float64]] = []
        self._rng = random.Random(0)
        self.counts: defaultdict[int, float] = defaultdict(float)
        self.steps = 0

    def run(self, count: int) -> Steps:
        """Record some steps. They count only if `keep` is called next."""
        if self._sites[0].module is not self._model:
            self._model = self._sites[0].module
            self._recorder = Recorder(self._runner, self._sites, self._timer.stamp)
        with self._recorder.recording():
            return self._runner.advance(count)

    def keep(self) -> None:
        events = self._recorder.events
        reading = self._tree.read(events)
        stretches = np.diff(self._timer.seconds([event[2] for event in events]))
        slots = np.array(reading.slots[:-1]) + 1  # so that "nobody's" is a bin too
        starts = [i for i, event in enumerate(events) if event[:2] == (PHASE, STEP_START)]
        size = 2 * len(self._tree.calls)
        self._sums = padded(self._sums, size)
        for start, end in zip(starts, [*starts[1:], len(slots)], strict=True):
            own = np.bincount(slots[start:end], stretches[start:end], size + 1)[1:].astype(float)
            self._sums += own
            self.steps += 1
            if len(self._sample) < _SAMPLED_STEPS:
                self._sample.append(own)
            elif (place := self._rng.randrange(self.steps)) < _SAMPLED_STEPS:
                self._sample[place] = own
        for call, _, _ in reading.spans:
            self.counts[call.index] += 1

    def stretched(self, factor: float) -> "LayerTimes":
        """As if each generation had had `factor` times the tokens after its first."""
        factors, other = self._tree.stretch(factor), copy.copy(self)
        other._sums = padded(self._sums, len(factors)) * factors
        other._sample = [padded(own, len(factors)) * factors for own in self._sample]
        other.counts = copy.copy(self.counts)
        for index in other.counts:
            other.counts[index] *= factors[2 * index]
        return other

    def means(self) -> NDArray[np.float64]:
        """Own seconds a step, by slot."""
        return padded(self._sums, 2 * len(self._tree.calls)) / self.steps

    def sample(self) -> NDArray[np.float64]:
        """Slots × sampled steps."""
        return np.stack([padded(own, 2 * len(self._tree.calls)) for own in self._sample], axis=1)


def padded(by_slot: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """With zeros for the calls that were first seen later."""
    return np.pad(by_slot, [(0, size - len(by_slot))] + [(0, 0)] * (by_slot.ndim - 1))
