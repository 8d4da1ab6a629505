"""The recipes that a search may try, made of the knobs' opportunities."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from hotlap.knobs import registry
from hotlap.knobs.opportunities import Opportunity
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value

Recipe = dict[str, Value]
Settings = Mapping[str, Value]


@dataclass(frozen=True)
class Limits:
    skip: Collection[str] = ()
    allow: Collection[str] = ()
    exact: bool = False
    # Then no sample comes again, and a cache has nothing to gain.
    one_epoch: bool = False


class Candidates:
    """`opportunities` has those within the limits, and `untried` says why a knob has none."""

    def __init__(self, base: Settings, situation: Situation, limits: Limits) -> None:
        self.base, self._situation, self._limits = dict(base), situation, limits
        self._can_run: dict[frozenset[tuple[str, Value]], bool] = {}
        self._stopped: list[Recipe] = []
        here, knobs = registry.under(base, situation), registry.all_knobs().values()
        found = {
            knob: list(map(self._beyond_base, registry.opportunities(knob, here))) for knob in knobs
        }
        others = [
            each.settings for some in found.values() for each in some if not self._barred(each)
        ]
        self.opportunities: list[Opportunity] = []
        self.untried: dict[str, str] = {}
        for knob, some in found.items():
            reasons = [self._barred(each) or self._why_unavailable(each, others) for each in some]
            self.opportunities += [each for each, why in zip(some, reasons, strict=True) if not why]
            reason = next(filter(None, [*reasons, registry.why_untried(knob, here)]), None)
            if reason and all(reasons) and situation.mode in knob.modes:
                self.untried[knob.name] = reason
        self.opportunities.sort(key=lambda each: -each.gain)

    def allows(self, recipe: Settings) -> bool:
        """Whether this search could have come to it."""
        offered = {name for each in self.opportunities for name in each.settings}
        added = self.added(recipe)
        return added.keys() <= offered and not self._barred(Opportunity(added))

    def added(self, recipe: Settings) -> Recipe:
        return {name: value for name, value in recipe.items() if self.base.get(name) != value}

    def rule_out(self, recipe: Settings) -> None:
        """And with it whatever has all its settings and the same backend."""
        self._stopped.append(dict(recipe))

    def is_viable(self, recipe: Settings) -> bool:
        if (key := frozenset(recipe.items())) not in self._can_run:
            # An ONNX file has an engine without asking for one.
            is_whole = self._situation.is_onnx_file or registry.completed(recipe) == recipe
            is_idle = self.added(recipe).keys() & registry.inert(recipe)
            problem = is_idle or registry.why_unavailable(recipe, self._situation)
            self._can_run[key] = is_whole and not problem
        return self._can_run[key] and not any(
            each.items() <= recipe.items() and _backend(each) == _backend(recipe)
            for each in self._stopped
        )

    def with_added(self, recipe: Settings, settings: Settings) -> Recipe:
        """The settings, and as much of the recipe as goes with them."""
        if self.is_viable(both := {**recipe, **settings}) or not _backend(settings):
            return both
        return self._filled({**self.base, **settings}, recipe)

    def without(self, recipe: Settings, name: str) -> Recipe:
        """What needs that setting goes with it."""
        rest = {key: value for key, value in recipe.items() if key != name}
        return rest if self.is_viable(rest) else self._filled(self.base, rest)

    def bare(self, backends: bool) -> list[tuple[Opportunity, Recipe]]:
        """Each backend's opportunity, or each of the others, with its recipe that has no more."""
        found = (each for each in self.opportunities if bool(_backend(each.settings)) == backends)
        return [(each, {**self.base, **each.settings}) for each in found]

    def bundles(self, is_gain: Callable[[Settings, Settings], bool]) -> Iterator[Recipe]:
        """With each likely backend and with none, all the settings that are expected to gain."""
        others = [each.settings for each in self.opportunities if not _backend(each.settings)]
        # Exact ones first, so that where a bundle is rejected they are the ones that stay.
        others.sort(key=lambda settings: not self._is_exact(settings))
        likely = [bare for _, bare in self.bare(backends=True) if is_gain(bare, self.base)]
        for recipe in (self.base, *likely):
            for settings in others:
                more = {**recipe, **settings}
                is_new = recipe.keys().isdisjoint(settings)
                if is_new and is_gain(more, recipe) and self.is_viable(more):
                    recipe = more
            yield dict(recipe)

    def _filled(self, recipe: Settings, more: Settings) -> Recipe:
        recipe = dict(recipe)
        for name in filter(more.__contains__, registry.all_knobs()):
            if name not in recipe and self.is_viable(recipe | {name: more[name]}):
                recipe[name] = more[name]
        return recipe

    def _beyond_base(self, found: Opportunity) -> Opportunity:
        return replace(found, settings=self.added(found.settings) or found.settings)

    def _is_exact(self, settings: Settings) -> bool:
        return "approximate" not in registry.risks(settings, {}, self._situation.mode)

    def _barred(self, found: Opportunity) -> str | None:
        for name in reversed(list(found.settings)):
            if name in self._limits.skip:
                return "left out by --skip"
            if name in self.base:
                return "fixed by the baseline's recipe"
            if found.changes_job and name not in self._limits.allow:
                return f"changes the job itself; --allow {name} lets tune try it"
        if self._limits.one_epoch and registry.fills_cache(found.settings):
            return "it gains only after the first epoch, and the job has no other"
        if self._limits.exact and not self._is_exact(found.settings):
            return "left out by --exact"
        return None

    def _why_unavailable(self, found: Opportunity, others: list[Settings]) -> str | None:
        """Some settings become possible once another is taken up."""
        recipe = {**self.base, **found.settings}
        if any(self.is_viable({**other, **recipe}) for other in ({}, *others)):
            return None
        return (
            registry.why_unavailable(recipe, self._situation) or "it would have nothing to act on"
        )


def _backend(recipe: Settings) -> tuple[str, Value] | None:
    knobs = registry.all_knobs()
    return next((setting for setting in recipe.items() if knobs[setting[0]].role.is_backend), None)
