"""The keys that a study file may set, and how the value of each is read."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias, get_args

from hotlap import recipe as recipes
from hotlap.api.run import PROFILERS
from hotlap.basics.files import exists, expanded
from hotlap.data import downloads
from hotlap.data.images import parse_normalization
from hotlap.data.recognize import GENERATED
from hotlap.errors import BadInput, missing_file, unknown
from hotlap.knobs import registry
from hotlap.machine import devices, limits
from hotlap.recipe import MODES, Value
from hotlap.results.models import FileKind
from hotlap.targets import models
from hotlap.targets.spec import OPTIMIZERS, TargetSpec
from hotlap.training.schedules import SCHEDULES

Settings: TypeAlias = dict[str, Any]
Reader: TypeAlias = Callable[[Any], Any]

TARGET_KEYS = tuple(option.name for option in fields(TargetSpec) if option.name != "arguments")
_COMMON = (*TARGET_KEYS, "set", "weights_from", "timeout")
_PLAN = ("epochs", "schedule")
KEYS_OF_RUN = {
    "profile": (*_COMMON, "steps", "profile"),
    "compare": (*_COMMON, *_PLAN, "variants", "sweep", "train", "pairs", "budget", "tolerance"),
    "train": (*(key for key in _COMMON if key != "mode"), *_PLAN, "profile"),
    "export": (*(key for key in _COMMON if key != "mode"), "formats", "unfused", "tolerance"),
}


def readers(home: Path) -> dict[str, Reader]:
    """Each reader checks a value and gives it in plain form. Paths are taken from `home`."""
    return {
        "target": lambda value: _target(text(value), home),
        "mode": choice("mode", MODES),
        "data": lambda value: _data(text(value), home),
        "weights": lambda value: str(_path(text(value), home)),
        "weights_from": text,
        **dict.fromkeys(("batch_size", "image_size", "num_classes", "subset"), _whole),
        **dict.fromkeys(("epochs", "steps", "pairs", "max_new_tokens"), _whole),
        "seed": lambda value: _whole(value, least=0),
        "input_shape": lambda value: [_whole(size) for size in listed(value)],
        "normalize": _normalization,
        "device": lambda value: str(devices.parse_device(text(value).lower())),
        **dict.fromkeys(("pretrained", "freeze_backbone", "train", "unfused"), switch),
        "optimizer": choice("optimizer", OPTIMIZERS),
        "schedule": choice("schedule", SCHEDULES),
        **dict.fromkeys(("lr", "weight_decay"), _number),
        **dict.fromkeys(("budget", "timeout"), _seconds),
        "tolerance": _fraction,
        "profile": choice("profiler", PROFILERS),
        "formats": lambda value: list(map(choice("format", get_args(FileKind)), listed(value))),
        "set": lambda value: _recipe(value, home),
        "variants": lambda value: [_recipe(each, home) for each in listed(value)],
        "sweep": _sweeps,
    }


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadInput(f"expected text in quotes, not {value!r}")
    return value.strip()


def listed(value: Any) -> list[Any]:
    """One item may go without its brackets."""
    return value if isinstance(value, list) else [value]


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise unknown("value", value, ("true", "false"))
    return word in ("true", "on", "yes", "1")


def choice(what: str, valid: Iterable[str]) -> Reader:
    def read(value: Any) -> str:
        if (word := text(value).lower()) not in valid:
            raise unknown(what, word, valid)
        return word

    return read


def data_set_name(data: str) -> str | None:
    """The data set that can be downloaded under this name, however it is spelled."""
    bare = re.sub(r"[-_ ]", "", data.lower())
    return next((name for name in downloads.SOURCES if name.replace("-", "") == bare), None)


def _whole(value: Any, least: int = 1) -> int:
    digits = re.fullmatch(r"([0-9]{1,20})(\.0)?", str(value).strip())
    if not digits or int(digits[1]) < least:
        raise BadInput(f"expected a whole number from {least}, not {value!r}")
    return int(digits[1])


def _number(value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadInput(f"expected a number that is not negative, not {value!r}")
    return number


def _seconds(value: Any) -> float:
    if not (seconds := _number(value)):
        raise BadInput("expected a number of seconds above zero")
    return seconds


def _fraction(value: Any) -> float:
    word = str(value).strip()
    fraction = _number(word[:-1]) / 100 if word.endswith("%") else _number(value)
    if fraction >= 1:
        raise BadInput(f'expected a fraction, such as 0.01 or "1%", not {value!r}')
    return fraction


def _normalization(value: Any) -> str:
    word = ",".join(map(str, listed(value))).lower()
    parse_normalization(word)
    return word


def _path(value: str, home: Path) -> Path:
    return home / expanded(value)


def _target(value: str, home: Path) -> str:
    file, _, function = value.rpartition(":")
    if file.endswith(".py"):
        return f"{_path(file, home)}:{function}"
    if file == "hf" and exists(_path(function, home)):
        return f"hf:{_path(function, home)}"
    if not file and Path(value).suffix:
        return str(_path(value, home))
    plain = value.lower().replace("_", "-")
    return plain if plain in models.NAMES else value


def _data(value: str, home: Path) -> str:
    path = _path(value, home)
    if exists(path):
        return str(path)
    if name := GENERATED if value.lower() == GENERATED else data_set_name(value):
        return name
    if re.fullmatch(r"(cifar|tiny)[\w-]*", value, re.IGNORECASE):
        raise unknown("data set or folder", value.lower(), downloads.SOURCES)
    raise missing_file("data", path)


def _recipe(value: Any, home: Path) -> dict[str, Value]:
    is_file = isinstance(value, str) and "=" not in value and value.lower() not in ("", "baseline")
    if is_file and (value.lower().endswith(".toml") or exists(_path(value, home))):
        return dict(registry.resolve(_path(value, home)))
    return _resolved(recipes.parse(value))


def _resolved(recipe: Mapping[str, Value]) -> dict[str, Value]:
    """`threads=all` lets one file suit machines of any size."""
    cores = {"threads": limits.usable_cores()} if recipe.get("threads") == "all" else {}
    return dict(registry.resolve({**recipe, **cores}))


def _sweeps(value: Any) -> list[str]:
    typed = []
    for each in listed(value):
        if isinstance(each, Mapping):
            typed += [f"{knob}={','.join(map(str, listed(v)))}" for knob, v in each.items()]
        else:
            typed.append(text(each))
    sweeps = []
    for sweep in typed:
        pairs = [pair for each in recipes.parse_sweep(sweep) for pair in _resolved(each).items()]
        sweeps.append(f"{pairs[0][0]}={','.join(str(setting) for _, setting in pairs)}")
    return sweeps
