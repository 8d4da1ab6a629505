"""Guesses at how long each part of the search will take, to fit it into the budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.runners.blocks import BLOCK_SECONDS
from hotlap.trials.entry import Entry

_ROUNDS = 8
# Compiling again from a warm cache, as a share of the first time.
_CACHED_SHARE = 0.4


@dataclass(frozen=True)
class Costs:
    baseline: Entry
    situation: Situation
    step_seconds: float

    def first_opening(self, recipe: Mapping[str, Value]) -> float:
        """Starting, preparing and checking a recipe that has not run yet."""
        knobs = registry.switched_on(recipe)
        preparing = sum(knob.preparation_seconds(self.situation) for knob in knobs)
        return self.reopening(self.baseline) + 6 * self.step_seconds + preparing

    def reopening(self, entry: Entry) -> float:
        if not entry.opening_seconds:
            return self.first_opening(entry.recipe)
        if len(entry.opening_seconds) > 1 or entry is self.baseline:
            return entry.opening_seconds[-1]
        return max(self.reopening(self.baseline), _CACHED_SHARE * entry.opening_seconds[0])

    def timing(self, workers: int) -> float:
        return workers * _ROUNDS * (max(BLOCK_SECONDS, self.step_seconds) + 0.02)

    def heat(self, entries: Sequence[Entry]) -> float:
        return sum(map(self.reopening, entries)) + self.timing(len(entries))

    def saving(self) -> float:
        if self.situation.mode == "train" or self.situation.is_script:
            return 0.0
        return self.reopening(self.baseline) + 2 + 0.03 * self.situation.modules
