"""The recipe that an idea makes, on top of what the search has found so far."""

from collections.abc import Mapping, Sequence

from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.search.ideas import Idea, Stage

Recipes = Sequence[Mapping[str, Value]]


def stacked(
    idea: Idea, found: Recipes, situation: Situation, second_try: bool
) -> dict[str, Value] | None:
    """`found` runs from the baseline to the best. None if it is nothing new, or can't run."""
    if (parent := _parent(idea, found, situation, second_try)) is None:
        return None
    recipe = {**parent, **idea.settings}
    for name in registry.inert(recipe):
        if name not in found[0]:
            del recipe[name]
    return None if recipe == found[-1] or registry.why_unavailable(recipe, situation) else recipe


def backend_of(recipe: Mapping[str, Value]) -> str | None:
    return next((knob.name for knob in registry.switched_on(recipe) if knob.is_backend), None)


def _parent(
    idea: Idea, found: Recipes, situation: Situation, second_try: bool
) -> Mapping[str, Value] | None:
    base, best = found[0], found[-1]
    needs_engine = registry.runs_in_engine(idea.settings)
    if not (registry.runs_in_engine(best) or situation.is_onnx_file):
        if idea.is_backend:
            return next((recipe for recipe in reversed(found) if not backend_of(recipe)), best)
        return None if needs_engine else best
    if not idea.is_backend:
        knobs = registry.switched_on(idea.settings)
        return None if all(knob.is_wasted_on_engines for knob in knobs) else best
    if not needs_engine:
        return None
    # Each engine and precision is chosen afresh, and inherits the rest. A rewrite that helps in
    # float can hinder int8, so that gets its second try without.
    afresh = ["int8", "amp"]
    if second_try and idea.stage is Stage.CONVERSION:
        afresh += [knob.name for knob in registry.switched_on(best) if knob.tunes_kernels]
    return {name: value for name, value in best.items() if name in base or name not in afresh}
