"""Which of the ideas in the queue go into the next race."""

from collections import Counter
from collections.abc import Mapping

from hotlap.knobs import registry
from hotlap.recipe import Value
from hotlap.search.costs import Costs
from hotlap.search.ideas import Idea, Stage

_RACE_SIZE = 4
# An idea that prepares for this long runs alone, so that running out of time loses no other.
_SLOW_SECONDS = 10
_LIKELY_GAIN, _LARGE_GAIN = 1.15, 3.0


class Picking:
    """`recipes` has the recipe that each idea makes on top of the `best` one."""

    def __init__(
        self,
        recipes: Mapping[Idea, Mapping[str, Value]],
        best: Mapping[str, Value],
        costs: Costs,
        seconds_left: float,
    ) -> None:
        self._costs, self._is_first = costs, best == costs.baseline.recipe
        self._on_gpu = costs.situation.device == "cuda"
        self._left = seconds_left - costs.timing(1 if self._is_first else 2)
        self._preparing = {idea: costs.preparing(recipes[idea], best) for idea in recipes}
        self._cost = {
            idea: costs.first_opening(recipe, best) + costs.timing(1)
            for idea, recipe in recipes.items()
        }
        affordable = _varied([idea for idea in recipes if self._cost[idea] <= self._left])
        self._ideas = self._crowded_out(affordable) or affordable

    def race(self) -> list[Idea]:
        """As many as suit one race and fit in the time left."""
        picked, left = list[Idea](), self._left
        for idea in self._ideas[:_RACE_SIZE]:
            is_slow = self._preparing[idea] >= _SLOW_SECONDS
            if picked and (self._cost[idea] > left or is_slow or idea.stage != picked[0].stage):
                break
            left -= self._cost[idea]
            picked.append(idea)
        return picked

    def lone_engine(self) -> list[Idea]:
        """For a first race that has no time for all its rounds: an engine's gain shows in few."""
        engines = [
            idea
            for idea, cost in self._cost.items()
            if idea.stage is Stage.ENGINE and cost - self._costs.timing(1) <= self._left
        ]
        return [] if set(engines) & set(self._ideas) else engines[:1]

    def group(self) -> Idea | None:
        """The likely settings as one idea, where adding them one by one would fail.

        A few slow steps can't show a gain of some percent, but they can show the sum of several.
        On a GPU, faster kernels gain nothing while the host can't launch them any faster, and
        fewer launches nothing while the kernels are slow.
        """
        if not (self._ideas and self._ideas[0].stage is Stage.SETTING):
            return None
        group, seconds, mode = Idea({}), 0.0, self._costs.situation.mode
        for idea in self._ideas:
            is_likely = idea.stage is Stage.SETTING and idea.expected_gain >= _LIKELY_GAIN
            is_exact = registry.risks(idea.settings, {}, mode) == {"exact"}
            if (
                is_likely
                and (is_exact or self._on_gpu)
                and group.settings.keys().isdisjoint(idea.settings)
            ):
                group.settings |= idea.settings
                seconds += self._cost[idea]
        # Each race takes up one setting, and the others then run again.
        count = len(group.settings)
        is_short = count * (seconds + self._costs.timing(2)) > self._left
        is_needed = self._on_gpu or (is_short and self._costs.has_slow_steps)
        return group if count > 1 and is_needed else None

    def _crowded_out(self, ideas: list[Idea]) -> list[Idea]:
        """A later idea that goes first, since another race of cheap ones may leave it no time."""
        if not ideas or (self._is_first and ideas[0].stage is Stage.ENGINE):
            return []  # an engine is the surest gain, and int8 needs its export anyway
        likeliest = max(ideas, key=lambda idea: idea.promise)
        large = next((idea for idea in ideas if idea.expected_gain >= _LARGE_GAIN), None)
        # On a GPU the likely settings went together, and compiling gains more than those left.
        best = max(ideas, key=lambda idea: idea.expected_gain) if self._on_gpu else None
        for top, margin in ((likeliest, 2.0), (large, 1.2), (best, 2.0)):
            if top and top.stage > ideas[0].stage:
                cheap = [idea for idea in ideas[:_RACE_SIZE] if idea.stage < top.stage]
                if margin * sum(self._cost[idea] for idea in (top, *cheap)) > self._left:
                    return [top]
        return []


def _varied(ideas: list[Idea]) -> list[Idea]:
    """Each knob's likeliest value first: a race of four worker counts would learn one thing."""
    seen: Counter[tuple[str, ...]] = Counter()
    turns = {}
    for idea in ideas:
        turns[idea] = 0 if idea.is_backend else seen[tuple(idea.settings)]
        seen[tuple(idea.settings)] += 1
    return sorted(ideas, key=lambda idea: (idea.stage, turns[idea]))
