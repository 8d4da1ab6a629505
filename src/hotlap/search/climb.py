"""The search itself: add whatever beats the best recipe so far, until ideas or time run out."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from hotlap.basics.defaults import PAIRS
from hotlap.knobs import registry
from hotlap.processes.workers import OutOfTime
from hotlap.recipe import Mode, Value, label
from hotlap.results.schema import Tuning
from hotlap.search.costs import Costs
from hotlap.search.ideas import Idea, Stage
from hotlap.search.picking import Picking
from hotlap.search.stacking import backend_of, stacked
from hotlap.stats.speedup import BAND, Speedup
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race, Rule
from hotlap.trials.rows import has_no_effect
from hotlap.trials.session import Session

RULE = Rule(
    fewest_rounds=5, most_rounds=20, standard_error=0.02, seconds_per_entry=1.5, drop_below=1
)
# An idea that lost by more than this gets a second try only under another backend.
_CLEAR_LOSS = 0.8


@dataclass
class Champion:
    entry: Entry
    # What each setting gained when it was added.
    evidence: dict[str, Speedup] = field(default_factory=dict)
    over_baseline: Speedup | None = None


def is_shown(gain: Speedup | None) -> bool:
    return gain is not None and gain.verdict() == "faster"


def is_promising(gain: Speedup | None) -> bool:
    """Whether more pairs stand a chance of showing it."""
    return gain is not None and gain.value > 1 + 2 * BAND


def is_open_question(gain: Speedup) -> bool:
    """Not shown, but a gain worth having isn't ruled out either."""
    return not is_shown(gain) and gain.high > 1 + 3 * BAND


def _is_hopeful(gain: Speedup) -> bool:
    return is_promising(gain) or (gain.value > 1 and is_open_question(gain))


def is_accurate(session: Session[Tuning], race: Race, entry: Entry) -> bool:
    """Scoring takes a while, so it waits until an approximate recipe is about to be taken up."""
    judged = "approximate" in session.bench.risks(entry) and session.bench.checks_accuracy
    return not judged or race.judge(entry)


def entry_for(recipe: Mapping[str, Value], base: Mapping[str, Value]) -> Entry:
    return Entry(label({k: v for k, v in recipe.items() if base.get(k) != v}), dict(recipe))


class Climb:
    def __init__(
        self,
        session: Session[Tuning],
        costs: Costs,
        ideas: list[Idea],
        deadline_for: Callable[[Champion], float],
        title: str = "Best so far",
    ) -> None:
        self._session, self._bench, self._costs = session, session.bench, costs
        self._deadline_for, self._title = deadline_for, title
        self._ideas, self._queue = ideas, list(ideas)
        self._tried = {frozenset(row.recipe.items()) for row in session.record.variants}
        self._outcomes: dict[Idea, tuple[float, str | None]] = {}  # its gain, and the backend
        # Races against the best so far in which nothing was shown to be faster.
        self._undecided: list[tuple[Race, dict[Entry, Idea]]] = []
        self._has_grouped = False
        # Every champion so far, the best last.
        self.champions = [Champion(session.bench.baseline)]

    @property
    def best(self) -> Champion:
        return self.champions[-1]

    def run(self) -> None:
        # An idea can gain on a later recipe what it didn't on an earlier one.
        for second_pass in (False, True):
            self._thorough = second_pass
            if second_pass:
                self._queue = [idea for idea in self._ideas if self._deserves_retry(idea)]
            while self._run_a_race():
                pass

    def has_tried(self, idea: Idea) -> bool:
        return idea in self._outcomes or idea.settings.items() <= self.best.entry.recipe.items()

    def challenge(self, other: Champion) -> None:
        """Take up the best of another climb, if it is shown to be faster."""
        race = self._session.new_race([self.best.entry], [other.entry], listed=False)
        self._bench.deadline, self._thorough = self._deadline_for(self.best), False
        with suppress(OutOfTime, Stopped):
            race.replicate(RULE)
            self._settle_close_calls(race, self.best.entry, {other.entry: Idea(other.entry.recipe)})
        if not other.entry.stopped and is_shown(race.speedup(other.entry, self.best.entry)):
            self.champions.append(other)
            self._session.say(f"{self._title}: {other.entry.name}")
        race.close()

    def _deserves_retry(self, idea: Idea) -> bool:
        gain, backend = self._outcomes.get(idea, (1.0, None))
        best = self.best.entry.recipe
        if idea.stage is Stage.ENGINE:  # with the settings that the best one has gained since
            return gain > _CLEAR_LOSS and "int8" not in best
        if idea.stage is Stage.CONVERSION:
            return gain > 0 and registry.runs_in_engine(idea.settings)
        other_backend = backend != backend_of(best)
        return gain > 0 and (gain > _CLEAR_LOSS or other_backend)

    def _recipe_with(self, idea: Idea) -> dict[str, Value] | None:
        found = [champion.entry.recipe for champion in self.champions]
        recipe = stacked(idea, found, self._costs.situation, self._thorough)
        return None if recipe is None or frozenset(recipe.items()) in self._tried else recipe

    def _next_race(self) -> dict[Entry, Idea]:
        self._bench.deadline, best = self._deadline_for(self.best), self.best.entry.recipe
        recipes = {idea: recipe for idea in self._queue if (recipe := self._recipe_with(idea))}
        picking = Picking(recipes, best, self._costs, self._bench.deadline - self._bench.now())
        group = None if self._has_grouped else picking.group()
        if not self._outcomes and (engine := picking.lone_engine()):
            recipes = {idea: recipes[idea] for idea in engine}
        elif group and (recipe := self._recipe_with(group)):
            recipes, self._has_grouped = {group: recipe}, True
        else:
            recipes = {idea: recipes[idea] for idea in picking.race()}
        self._queue = [idea for idea in self._queue if idea not in recipes]
        self._tried |= {frozenset(recipe.items()) for recipe in recipes.values()}
        return {entry_for(recipes[idea], self._bench.baseline.recipe): idea for idea in recipes}

    def _run_a_race(self) -> bool:
        holder = self.best
        if picked := self._next_race():
            anchors = [self._bench.baseline, holder.entry]
            race = self._session.new_race(anchors, list(picked), listed=True)
            self._undecided += [] if self._thorough else [(race, picked)]
        elif self._thorough and self._undecided:
            race, picked = self._undecided.pop(0)
        else:
            return False
        self._race(race, picked)
        if self.best is not holder:
            self._undecided.clear()
        return True

    def _race(self, race: Race, picked: dict[Entry, Idea]) -> None:
        holder, baseline = self.best, self._bench.baseline
        gains: dict[Entry, Speedup] = {}
        try:
            with suppress(OutOfTime):
                if not race.replicates:
                    race.replicate(RULE)
                self._settle_close_calls(race, holder.entry, picked)
            gains = _gains(race, holder.entry, picked)
            with suppress(OutOfTime):
                for entry in sorted(gains, key=lambda entry: -gains[entry].value):
                    if is_shown(gains[entry]) and is_accurate(self._session, race, entry):
                        self._crown(entry, picked, gains)
                        self.best.over_baseline = race.speedup(entry, baseline)
                        break
            self._follow_up(picked, gains)
        except Stopped:  # the best so far failed in a later process: fall back to the one before
            self.champions.remove(holder)
            self._queue[:0] = picked.values()
        for entry, idea in picked.items():
            if entry.stopped or race.speedup(entry, holder.entry):
                gain = gains[entry].value if entry in gains and not entry.stopped else 0.0
                self._outcomes[idea] = (gain, backend_of(entry.recipe))
        race.close(e for e in [holder.entry, *picked] if e not in (baseline, self.best.entry))
        self._session.update()

    def _settle_close_calls(self, race: Race, holder: Entry, picked: dict[Entry, Idea]) -> None:
        """A small gain needs more pairs to be shown. With a clear winner it waits its turn."""
        for _ in range(PAIRS - 1):
            gains = _gains(race, holder, picked)
            # Once every idea has had its turn, the time left may go to fainter hopes.
            is_close = _is_hopeful if self._thorough else is_promising
            close = [entry for entry, gain in gains.items() if is_close(gain)]
            if not close or any(map(is_shown, gains.values())):
                return
            if (
                self._bench.now() + self._costs.replicate(race.anchors + close)
                > self._bench.deadline
            ):
                return
            race.close()
            race.replicate(RULE, close)

    def _crown(self, entry: Entry, picked: dict[Entry, Idea], gains: dict[Entry, Speedup]) -> None:
        idea, before = picked[entry], self.best
        changed = (k for k, v in idea.settings.items() if before.entry.recipe.get(k) != v)
        evidence = before.evidence | (idea.evidence or dict.fromkeys(changed, gains[entry]))
        self.champions.append(
            Champion(entry, {k: v for k, v in evidence.items() if k in entry.recipe})
        )
        self._session.say(f"{self._title}: {entry.name}")

    def _follow_up(self, picked: dict[Entry, Idea], gains: dict[Entry, Speedup]) -> None:
        """The other settings that gained go next: together, and each on top of a new best."""
        taken = picked[self.best.entry].settings if self.best.entry in picked else {}
        others = {
            idea: gains[entry]
            for entry in sorted(gains, key=lambda entry: -gains[entry].value)
            if not entry.stopped and not (idea := picked[entry]).is_backend
            if idea.settings.keys().isdisjoint(taken)
        }
        if taken:
            self._queue[:0] = [idea for idea, gain in others.items() if is_promising(gain)]
        if len((together := _together(others, self._costs.situation.mode)).settings) > 1:
            self._queue.insert(0, together)


def _together(gains: dict[Idea, Speedup], mode: Mode) -> Idea:
    """Noise that hides each of several small gains may not hide their sum.

    `gains` has the largest first. Only an exact setting comes along without a gain of its own.
    """
    together = Idea({})
    for idea, gain in gains.items():
        is_exact = registry.risks(idea.settings, {}, mode) == {"exact"}
        is_new = len(idea.settings) == 1 and idea.settings.keys().isdisjoint(together.settings)
        if is_new and (is_shown(gain) or (is_exact and _is_hopeful(gain))):
            together.settings |= idea.settings
            together.evidence |= dict.fromkeys(idea.settings, gain)
    if not all(map(is_shown, together.evidence.values())):
        together.evidence.clear()
    return together


def _gains(race: Race, holder: Entry, picked: dict[Entry, Idea]) -> dict[Entry, Speedup]:
    """Over the best so far, for the entries that ran and whose new settings did something."""
    return {
        entry: gain
        for entry, idea in picked.items()
        if not entry.stopped
        and not all(has_no_effect(entry.effects.get(name, "")) for name in idea.settings)
        and (gain := race.speedup(entry, holder))
    }
