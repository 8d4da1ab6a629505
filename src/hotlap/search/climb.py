"""The search itself: add whatever beats the best recipe so far, until ideas or time run out."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from hotlap.defaults import PAIRS
from hotlap.knobs import registry
from hotlap.processes.workers import OutOfTime
from hotlap.recipe import Value, label
from hotlap.results.schema import Tuning
from hotlap.search.costs import Costs
from hotlap.search.ideas import Idea
from hotlap.stats.speedup import BAND, Speedup
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race, Rule
from hotlap.trials.rows import has_no_effect
from hotlap.trials.session import Session

RULE = Rule(
    fewest_rounds=5, most_rounds=20, standard_error=0.02, seconds_per_entry=1.5, drop_below=1
)
_RACE_SIZE = 4
# An idea that lost by more than this gets a second try only under another backend.
_CLEAR_LOSS = 0.8


@dataclass
class Champion:
    entry: Entry
    # What each setting gained when it was added.
    evidence: dict[str, Speedup] = field(default_factory=dict)


def is_shown(gain: Speedup | None) -> bool:
    return gain is not None and gain.verdict() == "faster"


def is_promising(gain: Speedup | None) -> bool:
    """Whether more pairs stand a chance of showing it."""
    return gain is not None and gain.value > 1 + 2 * BAND


def is_open_question(gain: Speedup) -> bool:
    """Not shown, but a gain worth having isn't ruled out either."""
    return not is_shown(gain) and gain.high > 1 + 3 * BAND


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
    ) -> None:
        self._session, self._bench, self._costs = session, session.bench, costs
        self._deadline_for = deadline_for
        self._ideas, self._queue = ideas, list(ideas)
        self._tried: set[frozenset[tuple[str, Value]]] = set()
        self._outcomes: dict[Idea, tuple[float, str | None]] = {}  # its gain, and the backend
        # Every champion so far, the best last. Backends are tried on the best eager one.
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
            while picked := self._next_race():
                self._race(picked)
        for idea in self._ideas:
            if idea not in self._outcomes:
                self._session.record.untried.setdefault(label(idea.settings), self._why_not(idea))

    def _why_not(self, idea: Idea) -> str:
        recipe = {**self._parent(idea).entry.recipe, **idea.settings}
        unavailable = registry.why_unavailable(recipe, self._costs.situation)
        return unavailable or "no time was left in the budget"

    def _deserves_retry(self, idea: Idea) -> bool:
        gain, backend = self._outcomes.get(idea, (1.0, None))
        other_backend = backend != _backend(self.best.entry.recipe)
        return not idea.is_backend and gain > 0 and (gain > _CLEAR_LOSS or other_backend)

    def _parent(self, idea: Idea) -> Champion:
        eager = [champion for champion in self.champions if not _backend(champion.entry.recipe)]
        return eager[-1] if idea.is_backend and eager else self.best

    def _recipe_with(self, idea: Idea) -> dict[str, Value] | None:
        """None if it would be nothing new, or can't run."""
        parent, base = self._parent(idea).entry.recipe, self._bench.baseline.recipe
        recipe = {**parent, **idea.settings}
        for name in registry.inert(recipe):
            if name not in base:
                del recipe[name]
        if recipe == parent or frozenset(recipe.items()) in self._tried:
            return None
        return None if registry.why_unavailable(recipe, self._costs.situation) else recipe

    def _next_race(self) -> dict[Entry, Idea]:
        """As many ideas from the queue as suit one race and fit in the time left."""
        self._bench.deadline = self._deadline_for(self.best)
        left = self._bench.deadline - self._bench.now() - self._costs.timing(2)
        recipes = {idea: recipe for idea in self._queue if (recipe := self._recipe_with(idea))}
        cost = {
            idea: self._costs.first_opening(recipe) + self._costs.timing(1)
            for idea, recipe in recipes.items()
        }
        affordable = [idea for idea in recipes if cost[idea] <= left]
        # Cheap ideas go first, unless another race of them would crowd out the likeliest idea.
        top = max(affordable, key=lambda idea: idea.promise, default=None)
        if (
            top
            and top.is_backend
            and 2 * sum(cost[i] for i in (top, *affordable[:_RACE_SIZE])) > left
        ):
            affordable = [top]
        picked: dict[Entry, Idea] = {}
        for idea in _varied(affordable)[:_RACE_SIZE]:
            # One that compiles runs alone, so that running out of time loses nothing else.
            if picked and (cost[idea] > left or _backend(recipes[idea]) == "compile"):
                break
            if picked and idea.is_backend != affordable[0].is_backend:
                break
            left -= cost[idea]
            self._queue.remove(idea)
            self._tried.add(frozenset(recipes[idea].items()))
            picked[entry_for(recipes[idea], self._bench.baseline.recipe)] = idea
        return picked

    def _race(self, picked: dict[Entry, Idea]) -> None:
        holder = self.best
        anchors = [self._bench.baseline, holder.entry]
        race = self._session.new_race(anchors, list(picked), listed=True)
        gains: dict[Entry, Speedup] = {}
        try:
            with suppress(OutOfTime):
                race.run_heat(RULE)
                self._settle_close_calls(race, holder.entry, picked)
            gains = _gains(race, holder.entry, picked)
            with suppress(OutOfTime):
                for entry in sorted(gains, key=lambda entry: -gains[entry].value):
                    if is_shown(gains[entry]) and is_accurate(self._session, race, entry):
                        self._crown(entry, picked, gains)
                        break
        except Stopped:  # the best so far failed in a later process: fall back to the one before
            self.champions.remove(holder)
            self._queue[:0] = picked.values()
        for entry, idea in picked.items():
            if entry.stopped or race.speedup(entry, holder.entry):
                gain = gains[entry].value if entry in gains and not entry.stopped else 0.0
                self._outcomes[idea] = (gain, _backend(entry.recipe))
        race.close(e for e in [holder.entry, *picked] if e not in (anchors[0], self.best.entry))
        self._session.update()

    def _settle_close_calls(self, race: Race, holder: Entry, picked: dict[Entry, Idea]) -> None:
        """A small gain needs more pairs to be shown. With a clear winner it waits its turn."""
        for _ in range(PAIRS - 1):
            gains = _gains(race, holder, picked)
            close = [
                entry
                for entry, gain in gains.items()
                # Once every idea has had its turn, the time left may go to fainter hopes.
                if is_promising(gain)
                or (self._thorough and gain.value > 1 and is_open_question(gain))
            ]
            if not close or any(map(is_shown, gains.values())):
                return
            if self._bench.now() + self._costs.heat(race.anchors + close) > self._bench.deadline:
                return
            race.close()
            race.run_heat(RULE, close)

    def _crown(self, entry: Entry, picked: dict[Entry, Idea], gains: dict[Entry, Speedup]) -> None:
        idea = picked[entry]
        added = idea.evidence or dict.fromkeys(idea.settings, gains[entry])
        self.champions.append(Champion(entry, {**self._parent(idea).evidence, **added}))
        self._session.say(f"Best so far: {entry.name}")
        # The others that gained are tried on top of it: each alone, and the sure ones together.
        others = [
            other
            for other in sorted(gains, key=lambda other: gains[other].value)
            if other is not entry and not other.stopped and is_promising(gains[other])
            if not picked[other].is_backend and not picked[other].settings.keys() & idea.settings
        ]
        self._queue[:0] = [picked[other] for other in reversed(others)]
        together = Idea({})
        for other in others:
            if is_shown(gains[other]) and len(picked[other].settings) == 1:
                together.settings |= picked[other].settings
                together.evidence |= dict.fromkeys(picked[other].settings, gains[other])
        if len(together.settings) > 1:
            self._queue.insert(0, together)


def _varied(ideas: list[Idea]) -> list[Idea]:
    """Each knob's likeliest value first: a race of four worker counts would learn one thing."""
    seen: Counter[tuple[str, ...]] = Counter()
    turns = {}
    for idea in ideas:
        turns[idea] = 0 if idea.is_backend else seen[tuple(idea.settings)]
        seen[tuple(idea.settings)] += 1
    return sorted(ideas, key=lambda idea: (idea.is_backend, turns[idea]))


def _gains(race: Race, holder: Entry, picked: dict[Entry, Idea]) -> dict[Entry, Speedup]:
    """Over the best so far, for the entries that ran and whose new settings did something."""
    return {
        entry: gain
        for entry, idea in picked.items()
        if not entry.stopped
        and not all(has_no_effect(entry.effects.get(name, "")) for name in idea.settings)
        and (gain := race.speedup(entry, holder))
    }


def _backend(recipe: Mapping[str, Value]) -> str | None:
    return next((knob.name for knob in registry.switched_on(recipe) if knob.is_backend), None)
