"""Which recipes go into the next race: those with the most to gain for the time that they take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hotlap.knobs.opportunities import Opportunity
from hotlap.recipe import Value, label
from hotlap.search.candidates import Candidates, Recipe, Settings
from hotlap.search.costs import SLOW_SECONDS, Costs
from hotlap.search.gains import Gains
from hotlap.stats.speedup import Speedup

_RACE_SIZE = 3
# As logs of a speed-up: what puts a setting in a bundle, and what makes a second try worth while.
_LIKELY_GAIN, _FAINTEST_HOPE = 0.03, 0.004
# The same, for a gain that close calls must leave time for, and for being rid of one setting.
_LARGE_GAIN, _SIMPLICITY = 0.1, 0.03
# A setting that fell this far short of its promise may have been hindered by another, and for one
# that removes measured work that is about as likely as not.
_SHORTFALL, _HINDERED = 0.4, 0.5
_SAFETY = 1.8
# A slow recipe goes before a quick one only if it promises this many times as much.
_FAR_BETTER = 2
# A recipe joins the race of a better one if it has this share of that one's worth.
_NEARLY_AS_GOOD = 0.3
# The guesses at how long trials take can't tell apart two that are this close.
_NEARLY_AS_CHEAP = 1.25
# What a recipe that could not run teaches about the settings that it shares with others.
_STOPPED = Speedup(0.9, 0.6, 1.35)


class Candidate(NamedTuple):
    recipe: Recipe
    improvement: float
    seconds: float

    @property
    def worth(self) -> float:
        return self.improvement / self.seconds


class Planner:
    def __init__(
        self, candidates: Candidates, costs: Costs, job_steps: int | None, remembered: Settings
    ) -> None:
        self._candidates, self._costs, self._job_steps = candidates, costs, job_steps
        self._remembered = remembered if candidates.allows(remembered) else {}
        self._gains = Gains(candidates.opportunities)
        self._tried: list[Recipe] = []
        self._best = candidates.base
        # Those tried against the present best, and the settings that a best has done without.
        self._raced: list[Recipe] = []
        self._shed: set[tuple[str, Value]] = set()

    def next_race(self, best: Settings, seconds_left: float) -> list[Recipe]:
        if best != self._best:
            is_simpler = best.items() < self._best.items()
            self._shed |= self._best.items() - best.items() if is_simpler else set()
            self._best, self._raced = dict(best), []
        left = seconds_left - self._costs.timing()
        ranked = sorted(self._open(best), key=lambda each: -each.worth)
        least = min((each.seconds for each in ranked), default=math.inf)
        # Where only one trial fits, a guess that is a second longer mustn't decide which it is.
        most = max(left, _NEARLY_AS_CHEAP * least) if not self._tried and least <= left else left
        fitting = [each for each in ranked if each.seconds <= most]
        known = self._candidates.with_added(best, self._remembered)
        if self._tried or not self._remembered:
            # One slow step at a time: the first gives an answer, and the next builds on its work.
            fitting = [e for e in fitting if self._costs.unprepared(e.recipe) < 2] or fitting
        if not fitting:
            # Preparing often takes less than was guessed, and the time is of no other use.
            may_fit = left > self._costs.trial({}) / 2
            untried = [each for each in ranked if not self._tried or self._is_new(each.recipe)]
            least = min((each.seconds for each in untried), default=0.0)
            cheap = [each.recipe for each in untried if each.seconds <= _NEARLY_AS_CHEAP * least]
            cheap.sort(key=lambda recipe: recipe != known)
            return cheap[:1] if may_fit else []
        if not self._tried and self._remembered and any(each.recipe == known for each in fitting):
            return [known]
        if not self._tried:  # an early answer, if one costs little of the budget
            quick = (each for each in fitting if self._costs.preparing(each.recipe) < SLOW_SECONDS)
            first = next(quick, None)
            if first and first.improvement > _LARGE_GAIN and first.seconds < left / 5:
                return [first.recipe]
        race = fitting[:1]
        for each in fitting[1:] if self._tried else ():  # the first answer shouldn't wait
            # One that is slow to prepare runs alone, so that running out of time loses no other.
            is_quick = max(self._costs.preparing(c.recipe) for c in (race[0], each)) < SLOW_SECONDS
            is_good = each.worth >= _NEARLY_AS_GOOD * race[0].worth
            fits = sum(c.seconds for c in (*race, each)) <= left
            if is_quick and is_good and fits and len(race) < _RACE_SIZE:
                race.append(each)
        # The most promising of all must not be crowded out by cheaper ones.
        top = max(fitting, key=lambda each: each.improvement)
        is_far_better = top.improvement > _FAR_BETTER * race[0].improvement
        if (
            is_far_better
            and top not in race
            and _SAFETY * sum(each.seconds for each in (top, *race)) > left
        ):
            race = [top]
        return [each.recipe for each in race]

    def learn(self, recipe: Recipe, over: Settings, gain: Speedup | None, stopped: bool) -> None:
        self._tried.append(dict(recipe))
        self._raced.append(dict(recipe))
        self._costs.note_prepared(recipe)
        if stopped:
            self._candidates.rule_out(recipe)
        if gain or stopped:
            self._gains.learn(recipe, over, gain if gain and not stopped else _STOPPED)

    def patience(self, race: list[Recipe], best: Settings, seconds_left: float) -> float:
        """How long the race may take. One slow recipe must not use up the time of all the rest."""
        others = (each for each in self._open(best) if each.recipe not in race)
        if not any(e.improvement > _LARGE_GAIN and e.seconds < seconds_left / 2 for e in others):
            return seconds_left
        expected = sum(map(self._costs.trial, race)) + self._costs.timing()
        return min(seconds_left, max(2 * expected, seconds_left / 2))

    def can_spare(self, best: Settings, seconds_after: float) -> bool:
        """Whether a close call may take the time, or a large gain needs it."""
        large = [each for each in self._open(best) if each.improvement > _LARGE_GAIN]
        top = max(large, key=lambda each: each.improvement, default=None)
        return seconds_after > (_SAFETY * top.seconds if top else 0.0)

    def untried(self, best: Settings) -> dict[str, str]:
        reasons = {}
        for each in filter(self._is_untried, self._candidates.opportunities):
            recipe = self._candidates.with_added(best, each.settings)
            if not self._candidates.is_viable(recipe):
                reason = "it needs or clashes with another setting, or a part of it has failed"
            elif self._handicap(recipe, best) == math.inf:
                reason = f"its start-up would not pay back within {self._job_steps:,} steps"
            else:
                reason = "no time was left in the budget"
            reasons[label(each.settings)] = reason
        return reasons

    def seconds_to_finish(self, best: Settings) -> float:
        """For the opportunities that are untried, and for one recipe that still promises a gain."""
        waiting = {label(each.recipe): each for each in self._open(best)}
        singles = (
            label(self._candidates.with_added(best, each.settings))
            for each in filter(self._is_untried, self._candidates.opportunities)
        )
        wanted = [waiting.pop(name) for name in dict.fromkeys(singles) if name in waiting]
        likely = [each for each in waiting.values() if self._is_gain(each.recipe, best)]
        wanted += sorted(likely, key=lambda each: -each.improvement)[:1]
        return sum(each.seconds + self._costs.timing() for each in wanted)

    def _open(self, best: Settings) -> Iterator[Candidate]:
        candidates, gains = self._candidates, self._gains
        hopes = {
            label(recipe): _HINDERED * promise - gains.expected(best, candidates.base)
            for promise, recipe in self._fallen_short(backends=False)
            if promise > _SHORTFALL and recipe not in self._tried
        }
        retries = [recipe for _, recipe in self._fallen_short(backends=True)]
        retries += [
            recipe
            for _, recipe in candidates.bare(backends=False)
            if hopes.get(label(recipe), 0) > 0
        ]
        recipes = [
            *retries,
            candidates.with_added(best, self._remembered),
            *candidates.bundles(self._belongs_in_bundle),
            *(candidates.with_added(best, each.settings) for each in candidates.opportunities),
            *(candidates.without(best, name) for name in candidates.added(best)),
            self._core(best),
        ]
        for recipe in {frozenset(each.items()): each for each in recipes}.values():
            shed = len(best) - len(recipe) if recipe.items() <= best.items() else 0
            is_known = recipe in self._raced if shed else recipe in (best, *self._tried)
            if is_known or recipe == candidates.base or not candidates.is_viable(recipe):
                continue
            if (handicap := self._handicap(recipe, best)) < math.inf:
                improvement = gains.improvement(recipe, best, handicap - shed * _SIMPLICITY)
                improvement = max(improvement, hopes.get(label(recipe), 0.0))
                is_due = shed or recipe in retries or not self._tried or self._is_new(recipe)
                slowness = max(1.0, self._costs.preparing(recipe) / SLOW_SECONDS)
                if is_due or improvement > _FAINTEST_HOPE * slowness:
                    yield Candidate(recipe, improvement, self._costs.trial(recipe))

    def _fallen_short(self, backends: bool) -> Iterator[tuple[float, Recipe]]:
        for found, recipe in self._candidates.bare(backends):
            promise = math.log(found.gain)
            if self._gains.expected(recipe, self._candidates.base) < promise - _SHORTFALL:
                yield promise, recipe

    def _core(self, best: Settings) -> Recipe:
        """Without all the settings that are now expected to add little."""
        recipe = dict(best)
        for name in self._candidates.added(best):
            if not self._is_gain(recipe, rest := self._candidates.without(recipe, name)):
                recipe = rest
        return recipe

    def _is_gain(self, recipe: Settings, over: Settings) -> bool:
        return self._gains.expected(recipe, over) > _LIKELY_GAIN

    def _belongs_in_bundle(self, recipe: Settings, over: Settings) -> bool:
        return self._shed.isdisjoint(recipe.items() - over.items()) and self._is_gain(recipe, over)

    def _is_untried(self, found: Opportunity) -> bool:
        return not any(found.settings.items() <= each.items() for each in self._tried)

    def _is_new(self, recipe: Recipe) -> bool:
        found = self._candidates.opportunities
        return any(e.settings.items() <= recipe.items() and self._is_untried(e) for e in found)

    def _handicap(self, recipe: Settings, best: Settings) -> float:
        """The log of the speed-up that would only just repay its longer start-up."""
        if not self._job_steps:
            return 0.0
        extra = self._costs.preparing(recipe, True) - self._costs.preparing(best, True)
        share = max(extra, 0.0) / (self._job_steps * self._costs.step_seconds)
        if share >= 1:
            return math.inf
        # The shorter the rest of the recipe makes the job, the more a start-up weighs in it.
        gain = math.exp(self._gains.expected(recipe, best))
        return max(-math.log(1 - share), math.log(1 + share * gain))
