"""Guesses at how long each part of the search will take, to fit it into the budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.runners.blocks import BLOCK_SECONDS
from hotlap.trials.entry import Entry

# A race with slow steps ends after its fewest rounds.
_ROUNDS, _SLOW_ROUNDS = 8, 5
_SLOW_STEP_SECONDS = 0.25
# Starting again with a warm cache, as a share of the first time.
_COMPILED_SHARE = 0.4
_EXPORTED_SHARE = 0.15


@dataclass(frozen=True)
class Costs:
    baseline: Entry
    situation: Situation
    step_seconds: float

    @property
    def has_slow_steps(self) -> bool:
        return self.step_seconds > _SLOW_STEP_SECONDS

    def preparing(self, recipe: Mapping[str, Value], after: Mapping[str, Value]) -> float:
        """Compiling, exporting or quantizing, less what the recipe `after` has left on disk."""
        knobs = registry.switched_on(recipe)
        if registry.runs_in_engine(recipe) and registry.runs_in_engine(after):
            if _model_file(recipe) == _model_file(after):
                knobs = [knob for knob in knobs if knob.name not in after]
            elif self.situation.device == "cpu":  # where an engine has nothing slow to build
                knobs = [knob for knob in knobs if not knob.is_foreign]
        return sum(knob.preparation_seconds(self.situation) for knob in knobs)

    def first_opening(self, recipe: Mapping[str, Value], after: Mapping[str, Value] = {}) -> float:
        """Starting, preparing and checking a recipe that has not run yet."""
        return self.reopening(self.baseline) + 6 * self.step_seconds + self.preparing(recipe, after)

    def reopening(self, entry: Entry) -> float:
        if not entry.opening_seconds:
            return self.first_opening(entry.recipe)
        if len(entry.opening_seconds) > 1 or entry is self.baseline:
            return entry.opening_seconds[-1]
        share = _EXPORTED_SHARE if registry.runs_in_engine(entry.recipe) else _COMPILED_SHARE
        return max(self.reopening(self.baseline), share * entry.opening_seconds[0])

    def timing(self, workers: int) -> float:
        rounds = _SLOW_ROUNDS if self.has_slow_steps else _ROUNDS
        return workers * rounds * (max(BLOCK_SECONDS, self.step_seconds) + 0.02)

    def replicate(self, entries: Sequence[Entry]) -> float:
        return sum(map(self.reopening, entries)) + self.timing(len(entries))

    def saving(self) -> float:
        if self.situation.mode == "train" or self.situation.is_script:
            return 0.0
        return self.reopening(self.baseline) + 2 + 0.03 * self.situation.modules


def _model_file(recipe: Mapping[str, Value]) -> dict[str, Value]:
    """The settings that decide which file an engine runs."""
    return {
        name: value
        for name, value in registry.completed(recipe).items()
        if (knob := registry.find_knob(name)).is_foreign
        or (name in registry.delegated(recipe) and not knob.refines_engine)
    }
