"""From a study's name or file to its checked contents. Every part is checked, used or not."""

import re
import tomllib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.basics import size_limits
from hotlap.basics.files import expanded, read_text
from hotlap.errors import BadInput, missing_file, unknown
from hotlap.knobs import registry
from hotlap.recipe import TOML_ERRORS, knob_name
from hotlap.results.study import Summary
from hotlap.studies import keys
from hotlap.studies.keys import KEYS_OF_RUN, Reader, Settings

SHIPPED = Path(__file__).parent / "shipped"
# Tables of settings that apply under a condition. A later one wins.
_OVERLAYS = ("without_gpu", "without_bf16", "quick")
_LONGEST_FOLDER = 60


@dataclass(frozen=True)
class Layers:
    """Settings, and those that replace them under each condition."""

    always: Settings
    overlays: dict[str, Settings]

    def under(self, conditions: Container[str]) -> list[Settings]:
        return [self.always, *(self.overlays[name] for name in _OVERLAYS if name in conditions)]


@dataclass(frozen=True)
class StepEntry:
    name: str
    about: str
    run: str
    layers: Layers


@dataclass(frozen=True)
class StudyFile:
    path: Path
    about: str
    layers: Layers
    steps: list[StepEntry]
    tables: list[Summary]


def slug(name: str) -> str:
    """A step's folder name, which is also what makes two spellings of its name the same."""
    return re.sub(r"[\W_]+", "-", name.casefold())[:_LONGEST_FOLDER].strip("-")


@contextmanager
def located(place: object) -> Iterator[None]:
    """Begin the message of a mistake with where it is."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def find_study(source: str) -> Path:
    path, shipped = expanded(source), {file.stem: file for file in SHIPPED.glob("*.toml")}
    if path.is_file():
        return path
    if source.lower() in shipped:
        return shipped[source.lower()]
    if path.is_dir():
        raise BadInput(f"{path} is a folder. To go on with a study there, give it as --out")
    if path.suffix or len(path.parts) > 1:
        raise missing_file("study file", path)
    raise unknown("study", source, [*sorted(shipped), *map(str, Path().glob("*.toml"))])


def read_study(path: Path) -> StudyFile:
    readers = keys.readers(path.absolute().parent)
    shared = [key for key in readers if key != "weights_from"]
    with located(path):
        content = _table(_toml(path), [*shared, *_OVERLAYS, "about", "step", "table"])
        if isinstance(content.get("steps"), list | dict):  # as a number, it is a profile's
            raise BadInput("write [[step]], not [[steps]]")
        size_limits.STUDY_STEPS.check(len(keys.listed(content.get("step", []))))
        steps: list[StepEntry] = []
        for number, table in enumerate(keys.listed(content.pop("step", [])), 1):
            steps.append(_step(table, number, steps, readers))
        if not steps:
            raise BadInput('there is no step. Add [[step]], and under it run = "profile"')
        tables = []
        for number, table in enumerate(keys.listed(content.pop("table", [])), 1):
            with located(f"table {number}"):
                tables.append(_summary(table, steps))
        about = _take(content, "about", str, "")
        return StudyFile(path, about, _layers(content, shared, readers), steps, tables)


def _toml(path: Path) -> dict[str, Any]:
    try:
        size_limits.STUDY_BYTES.check_file(path)
        text = read_text(path)
        return tomllib.loads(text)
    except OSError as error:
        raise BadInput(f"can't be read: {error.strerror}") from None
    except TOML_ERRORS as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1].strip()[:120] if number else ""
        hint = "Write paths with /" if "\\" in line else 'Lines read: target = "resnet20"'
        raise BadInput(f"not valid TOML: {error}{': ' * bool(line)}{line}. {hint}") from None


def _table(content: Any, valid: Iterable[str]) -> dict[str, Any]:
    """With its keys in their one spelling."""
    if not isinstance(content, Mapping):
        raise BadInput(f"expected a table of keys, not {content!r}")
    table = {}
    for key, value in content.items():
        name = knob_name(key)
        if name in table:
            raise BadInput(f"{name} is set twice")
        if name not in valid:
            if "set" in valid and name in registry.all_knobs():
                raise BadInput(f'{key} is a knob: write set = "{name}=..." or make it a variant')
            raise unknown("key", name, valid)
        table[name] = value
    return table


def _take(table: dict[str, Any], key: str, read: Reader, default: Any = None) -> Any:
    with located(key):
        if key not in table and default is None:
            raise BadInput("this key is missing")
        return read(table.pop(key)) if key in table else default


def _layers(content: dict[str, Any], valid: Iterable[str], readers: dict[str, Reader]) -> Layers:
    def settings(table: Any) -> Settings:
        checked = _table(table, valid)
        return {key: _take(checked, key, readers[key]) for key in list(checked)}

    overlays = {name: _take(content, name, settings, {}) for name in _OVERLAYS}
    return Layers(settings(content), overlays)


def _step(
    content: Any, number: int, earlier: list[StepEntry], readers: dict[str, Reader]
) -> StepEntry:
    with located(f"step {number}"):
        table = _table(content, ["name", "about", "run", *_OVERLAYS, *readers])
        run = _take(table, "run", keys.choice("kind of step", KEYS_OF_RUN))
        name = _take(table, "name", keys.text, run)
        if not slug(name):
            raise BadInput(f"name: {name!r} needs a letter or a digit, to name its folder")
        if any(slug(name) == slug(step.name) for step in earlier):
            raise BadInput(f"name: an earlier step is called {name!r} too. Give each its own name")
    with located(f"step {name!r}"):
        for key in table:
            takers = [kind for kind, valid in KEYS_OF_RUN.items() if key in valid]
            if takers and run not in takers:
                raise BadInput(f"{key} is for {' and '.join(takers)} steps, not for {run}")
        about = _take(table, "about", str, "")
        trainings = [step for step in earlier if step.run == "train"]
        source = {"weights_from": lambda value: _named(value, trainings, "earlier train step")}
        layers = _layers(table, KEYS_OF_RUN[run], readers | source)
        if any({"weights", "weights_from"} <= each.keys() for each in layers.under(_OVERLAYS)):
            raise BadInput("give weights or weights_from, not both")
        return StepEntry(name, about, run, layers)


def _named(value: Any, steps: list[StepEntry], what: str) -> str:
    names = {slug(step.name): step.name for step in steps}
    if slug(keys.text(value)) not in names:
        raise unknown(what, value, names.values())
    return names[slug(value)]


def _summary(content: Any, steps: list[StepEntry]) -> Summary:
    table = _table(content, ["title", "steps", "side_by_side"])
    side_by_side = _take(table, "side_by_side", keys.switch, False)
    kinds = ["compare"] if side_by_side else ["compare", "train"]
    fitting = [step for step in steps if step.run in kinds]

    def names(value: Any) -> list[str]:
        if not keys.listed(value):
            raise BadInput("name at least one step")
        return [_named(each, fitting, f"{' or '.join(kinds)} step") for each in keys.listed(value)]

    title = _take(table, "title", keys.text, "Summary")
    return Summary(title=title, steps=_take(table, "steps", names), side_by_side=side_by_side)
