"""Guesses at how long each part of the search will take, to fit it into the budget."""

from collections.abc import Sequence

from hotlap.knobs import registry
from hotlap.knobs.base import Knob, Role
from hotlap.knobs.situation import Situation
from hotlap.runners.blocks import BLOCK_SECONDS
from hotlap.search.candidates import Settings
from hotlap.trials.entry import SLOW_STEP_SECONDS, Entry
from hotlap.trials.race import Rule

# Preparing for this long is slow.
SLOW_SECONDS = 3
_OVERRUN_FACTOR = 3
_WARM_STEPS, _CHECKED_STEPS = 2, 4
# Preparing again with a warm cache, as a share of the first time.
_COMPILED_SHARE, _EXPORTED_SHARE = 0.4, 0.1


class Costs:
    def __init__(self, baseline: Entry, situation: Situation, step_seconds: float) -> None:
        self._baseline, self._situation, self._baseline_step = baseline, situation, step_seconds
        self._starting = max(0.1, baseline.opening_seconds[-1] - _WARM_STEPS * step_seconds)
        self._prepared: set[object] = set()
        # For the knobs that have taken longer to prepare than they were given.
        self._slowdowns: dict[type[Knob], float] = {}
        # The speed-up of the best recipe so far, which any worth trying will be near.
        self.lead = 1.0

    @property
    def step_seconds(self) -> float:
        return self._baseline_step / self.lead

    @property
    def rule(self) -> Rule:
        """For a trial of the search. Slow steps are ranked on as few as two of them."""
        return Rule(
            fewest_rounds=2 if self.step_seconds > SLOW_STEP_SECONDS else 5,
            most_rounds=20,
            standard_error=0.02,
            seconds_per_entry=max(1.5, 3.5 * self.step_seconds),
            steers=True,
        )

    def note_prepared(self, recipe: Settings) -> None:
        self._prepared.update(self._product(knob, recipe) for knob in registry.switched_on(recipe))

    def note_overrun(self, recipe: Settings) -> None:
        """The blame goes to the knob that was expected to take the longest."""
        knobs = registry.switched_on(recipe)
        if knob := max(knobs, key=lambda k: k.preparation_seconds(self._situation), default=None):
            self._slowdowns[knob] = _OVERRUN_FACTOR * self._slowdowns.get(knob, 1.0)

    def preparing(self, recipe: Settings, is_cached: bool = False) -> float:
        """Compiling, exporting or quantizing, less what earlier trials have left on disk."""
        share = _EXPORTED_SHARE if registry.runs_in_engine(recipe) else _COMPILED_SHARE
        slow = (k for k in registry.switched_on(recipe) if k.preparation_seconds(self._situation))
        return sum(
            knob.preparation_seconds(registry.under(recipe, self._situation))
            * (
                share
                if is_cached or self._is_prepared(knob, recipe)
                else self._slowdowns.get(knob, 1.0)
            )
            for knob in slow
        )

    def unprepared(self, recipe: Settings) -> int:
        """How many of its knobs have yet to compile, export or quantize."""
        slow = (
            k
            for k in registry.switched_on(recipe)
            if k.preparation_seconds(self._situation) >= SLOW_SECONDS
        )
        return sum(not self._is_prepared(knob, recipe) for knob in slow)

    def trial(self, recipe: Settings) -> float:
        """Starting, checking and timing a recipe that has not run yet."""
        steps = _WARM_STEPS + _CHECKED_STEPS
        return self._starting + self.preparing(recipe) + steps * self.step_seconds + self.timing()

    def timing(self, entry: Entry | None = None) -> float:
        step = self._baseline_step if entry is self._baseline else self.step_seconds
        if entry and registry.fills_cache(entry.recipe):  # each block also has new samples
            step += self._baseline_step
        return (3 if step > SLOW_STEP_SECONDS else 8) * (max(BLOCK_SECONDS, step) + 0.02)

    def replicate(self, entries: Sequence[Entry]) -> float:
        return sum(self._reopening(entry) + self.timing(entry) for entry in entries)

    def saving(self) -> float:
        if self._situation.mode == "train" or self._situation.is_script:
            return 0.0
        return self._starting + 5 + 0.03 * self._situation.modules + 4 * self.step_seconds

    def _reopening(self, entry: Entry) -> float:
        if len(entry.opening_seconds) > 1 or entry is self._baseline:
            return entry.opening_seconds[-1]
        return self._starting + self.preparing(entry.recipe) + _WARM_STEPS * self.step_seconds

    def _is_prepared(self, knob: type[Knob], recipe: Settings) -> bool:
        return self._product(knob, recipe) in self._prepared

    def _product(self, knob: type[Knob], recipe: Settings) -> object:
        """What it leaves in a cache. Engines on a CPU share one export, and build nothing slow."""
        if knob.role is Role.ENGINE and self._situation.device == "cpu":
            return knob
        shaping = (
            k for k in registry.switched_on(recipe) if k.role.is_backend or k.role is Role.KERNELS
        )
        return knob, recipe.get(knob.name), *((k, recipe.get(k.name)) for k in shaping)
