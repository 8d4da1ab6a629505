"""Recipes: values for some knobs, and their spellings as text and as TOML.

This is syntax only. `knobs.registry.resolve` knows which names and values exist.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, TypeAlias, cast

from hotlap.basics import size_limits
from hotlap.basics.files import exists, expanded, read_text
from hotlap.errors import BadInput, missing_file

Value: TypeAlias = str | int
Mode: TypeAlias = Literal["train", "infer"]
RecipeLike: TypeAlias = Mapping[str, object] | str | os.PathLike[str]

MODES = ("train", "infer")
# Besides its own ValueError, tomllib lets out those of endless numbers and of endless nesting.
TOML_ERRORS = (ValueError, RecursionError)
_MODE_COMMENT = "# hotlap recipe, tuned with --mode "


class Recipe(dict[str, Value]):
    """A dict of knob values. One that `tune` made also remembers the mode it is for."""

    mode: Mode | None = None
    file: Path | None = None

    def for_mode(self, mode: Mode | None) -> "Recipe":
        copy = Recipe(self)
        copy.mode = mode
        return copy


def label(recipe: Mapping[str, Value]) -> str:
    return ",".join(f"{name}={value}" for name, value in recipe.items()) or "baseline"


def to_toml(recipe: Mapping[str, Value], mode: Mode) -> str:
    lines = [f"{name} = {json.dumps(value)}" for name, value in recipe.items()]
    return "\n".join([_MODE_COMMENT + mode, *lines]) + "\n"


def parse(source: RecipeLike) -> Recipe:
    """Read a mapping, a `knob=value[,knob=value]` string, or a recipe file or run folder."""
    if isinstance(source, Mapping):
        return _from_pairs(list(source.items())).for_mode(getattr(source, "mode", None))
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"a recipe is a dict, 'knob=value' or a file's path, not {source!r}")
    if isinstance(source, str) and not os.path.isfile(expanded(source)):  # noqa: PTH113 (never raises)
        if source.strip().lower() in ("", "baseline"):
            return Recipe()
        if not source.endswith(".toml") and not os.path.isdir(expanded(source)):  # noqa: PTH112
            return _from_text(source)
    return _from_file(expanded(source))


def parse_sweep(text: str) -> list[Recipe]:
    """Turn `knob=a,b,c` into one recipe for each value."""
    name, _, listed = text.partition("=")
    values = [value for value in listed.split(",") if value.strip()]
    if not values:
        raise BadInput(f"a sweep is written knob=a,b,c, not {text!r}")
    return [_from_pairs([(name, value)]) for value in values]


def knob_name(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def knob_names(lists: Iterable[str] | str) -> list[str]:
    """Of such as `--skip amp,compile --skip int8`."""
    joined = lists if isinstance(lists, str) else ",".join(lists)
    return [knob_name(part) for part in joined.split(",") if part.strip()]


def _from_text(text: str) -> Recipe:
    pairs: list[tuple[str, object]] = []
    for part in filter(str.strip, text.split(",")):
        name, equals, value = part.partition("=")
        if not equals:
            raise BadInput(
                f"{part.strip()!r} is neither knob=value (such as amp=bf16) nor a recipe file"
            )
        pairs.append((name, value))
    return _from_pairs(pairs)


def _from_file(path: Path) -> Recipe:
    if exists(path) and path.is_dir():
        path = path / "recipe.toml"
    if not exists(path):
        raise missing_file("recipe file", path)
    try:
        size_limits.RECIPE_BYTES.check_file(path)
        text = read_text(path)
        recipe = _from_pairs(list(tomllib.loads(text).items()))
    except (OSError, BadInput) as error:
        raise BadInput(f"{path}: {error}") from None
    except TOML_ERRORS as error:
        raise BadInput(f'{path} is not valid TOML: {error}. Lines read: amp = "bf16"') from None
    if noted := re.search(rf"^{_MODE_COMMENT}(train|infer)\s*$", text, re.MULTILINE):
        recipe.mode = cast(Mode, noted[1])
    recipe.file = path
    return recipe


def _from_pairs(pairs: list[tuple[str, object]]) -> Recipe:
    recipe = Recipe()
    for key, value in pairs:
        name = knob_name(str(key))
        if name in recipe:
            raise BadInput(f"{name} is set twice")
        recipe[name] = _value(name, value)
    return recipe


def _value(name: str, value: object) -> Value:
    if not isinstance(value, str | int) and not hasattr(value, "__index__"):
        raise BadInput(f"the value of {name} must be a word or a whole number, not {value!r}")
    text = str(value).strip().lower()
    if re.fullmatch(r"-?[0-9]{1,20}", text):  # int() raises for thousands of digits
        return int(text)
    return {"true": "on", "yes": "on", "false": "off", "no": "off"}.get(text, text)
