"""Finding the knobs, and the questions that concern a whole recipe."""

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import get_args

from hotlap import recipe as recipes
from hotlap.engines.session import piece_size
from hotlap.errors import BadInput, unknown
from hotlap.knobs.base import Knob, Role
from hotlap.knobs.names import knob_modules, knob_names
from hotlap.knobs.opportunities import Opportunity
from hotlap.knobs.situation import Situation
from hotlap.recipe import Mode, Recipe, RecipeLike, Value
from hotlap.results.schema import Risk


@cache
def all_knobs() -> dict[str, type[Knob]]:
    """Every knob by name, in the order in which they are applied."""
    return {knob.name: knob for knob in knobs_among({*knob_modules(), *Knob.by_name})}


def knobs_among(names: Iterable[str]) -> list[type[Knob]]:
    """In that order. Only their own files are imported, since a job waits for that."""
    return sorted(filter(None, map(_knob_named, names)), key=lambda knob: (knob.order, knob.name))


def _knob_named(name: str) -> type[Knob] | None:
    if name not in Knob.by_name and name in knob_modules():
        importlib.import_module(knob_modules()[name])
    return Knob.by_name.get(name)


def find_knob(name: str) -> type[Knob]:
    if (knob := _knob_named(recipes.knob_name(name))) is None:
        raise unknown("knob", name, knob_names())
    return knob


def resolve(source: RecipeLike) -> Recipe:
    """Read a recipe, and check its names and values."""
    recipe = recipes.parse(source)
    try:
        recipe.update({name: find_knob(name).parse(value) for name, value in recipe.items()})
    except BadInput as error:
        raise BadInput(f"{recipe.file}: {error}" if recipe.file else str(error)) from None
    return recipe


def completed(recipe: Mapping[str, Value]) -> dict[str, Value]:
    """With the settings that others need, where the recipe leaves them out."""
    needed = (knob.needs_for(recipe[knob.name]) for knob in _named_and_on(recipe))
    return {name: value for needs in needed for name, value in needs.items()} | dict(recipe)


def switched_on(recipe: Mapping[str, Value]) -> list[type[Knob]]:
    return _named_and_on(completed(recipe))


def _named_and_on(recipe: Mapping[str, Value]) -> list[type[Knob]]:
    return [knob for knob in knobs_among(recipe) if not knob.is_off(recipe[knob.name])]


def runs_in_engine(recipe: Mapping[str, Value]) -> bool:
    return any(knob.role is Role.ENGINE for knob in switched_on(recipe))


def fills_cache(recipe: Mapping[str, Value]) -> bool:
    return any(knob.fills_cache for knob in switched_on(recipe))


def delegated(recipe: Mapping[str, Value]) -> dict[str, Value]:
    """The settings that an engine carries out."""
    recipe = completed(recipe)
    found = {
        name: recipe[name]
        for knob in switched_on(recipe)
        for name, values in knob.carries_out(recipe[knob.name]).items()
        if name in recipe and (not values or recipe[name] in values)
    }
    if "int8" in found and found.get("amp") == "fp16":  # the file has one precision or the other
        del found["amp"]
    return found


def inert(recipe: Mapping[str, Value]) -> list[str]:
    """The knobs that do nothing because the model runs outside PyTorch."""
    knobs = switched_on(recipe) if runs_in_engine(recipe) else []
    return [k.name for k in knobs if k.role is Role.KERNELS and k.name not in delegated(recipe)]


def model_changes(recipe: Mapping[str, Value]) -> dict[str, Value]:
    """The settings that make another model of it."""
    return {knob.name: recipe[knob.name] for knob in switched_on(recipe) if knob.role is Role.MODEL}


def why_unavailable(recipe: Mapping[str, Value], situation: Situation) -> str | None:
    recipe = completed(recipe)
    knobs = switched_on(recipe)
    backends = [knob.name for knob in knobs if knob.role.is_backend]
    if len(backends) > 1:
        return f"{' and '.join(backends)} each replace eager execution: choose one"
    situation = under(recipe, situation)
    for knob in sorted(knobs, key=lambda knob: not knob.needs_for(recipe[knob.name])):
        if situation.mode not in knob.modes:
            return f"{knob.name} is for --mode {knob.modes[0]} only"
    for knob in knobs:
        if knob.name in situation.scripts_own:
            return f"the script sets up {knob.name} itself, so it is left alone"
        value, in_engine = recipe[knob.name], knob.name in delegated(recipe)
        if knob.needs_for(value) and not in_engine:
            named = ",".join(f"{name}={recipe[name]}" for name in knob.needs_for(value))
            return f"{named} can't run {knob.name}={value}"
        needs_torch = knob.role in (Role.KERNELS, Role.MODEL, Role.BACKEND)
        if situation.is_onnx_file and needs_torch and not in_engine:
            return f"{knob.name} needs a PyTorch model, and the target is an ONNX file"
        if reason := knob.unavailable(value, situation):
            return reason
    return None


def under(recipe: Mapping[str, Value], situation: Situation) -> Situation:
    """The situation as the recipe changes it."""
    in_engine = delegated(recipe)
    piece = piece_size(in_engine, situation.batch_size)
    return replace(
        situation,
        streams=int(in_engine.get("streams", 1)),
        piece_size=piece if piece < situation.batch_size else None,
        given_threads=int(recipe.get("threads", 0)) or situation.given_threads,
        device=str(recipe.get("device", situation.device)).partition(":")[0],
        workers=int(recipe.get("workers", situation.workers)),
        threads=int(recipe.get("threads", situation.threads)),
        engine=str(completed(recipe).get("engine", situation.engine)),
        compile_mode=str(recipe.get("compile", situation.compile_mode)),
        settings={knob.name: completed(recipe)[knob.name] for knob in switched_on(recipe)},
        amp=str(in_engine.get("amp", "")),
        engine_tf32="tf32" in in_engine,
    )


def opportunities(knob: type[Knob], situation: Situation) -> list[Opportunity]:
    is_fit = situation.mode in knob.modes and _suits(knob, situation)
    found = knob.opportunities(situation) if is_fit else []
    return [e for e in found if all(_suits(find_knob(name), situation) for name in e.settings)]


def why_untried(knob: type[Knob], situation: Situation) -> str:
    reason = knob.why_untried(situation)
    return reason if _suits(knob, situation) or not reason else "it doesn't speed up generate"


def _suits(knob: type[Knob], situation: Situation) -> bool:
    """A model that is called with a growing cache can't be exported or compiled as it is."""
    is_aside = knob.role is Role.SETTING and not knob.hides_layers
    return not situation.generating or is_aside or knob.suits_generation


def risks(recipe: Mapping[str, Value], base: Mapping[str, Value], mode: Mode) -> set[Risk]:
    """How far the settings that differ from `base` can change the results."""
    found: set[Risk] = {"exact"}
    for name, value in recipe.items():
        if base.get(name) != value:
            knob = find_knob(name)
            values = [v for v in (value, base.get(name)) if v is not None and not knob.is_off(v)]
            if name not in inert(recipe) or name in base:
                found.update(knob.risk(v, mode) for v in values)
    return found


def highest(found: set[Risk]) -> Risk:
    return max(found, key=get_args(Risk).index)
