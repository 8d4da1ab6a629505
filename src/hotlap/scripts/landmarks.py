"""Where in a running script's source its loader, optimizer, models and loop are."""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from hotlap.pytorch.places import Place, is_users_file, users_modules
from hotlap.scripts.frameworks import Framework, framework_of, is_hugging_face_trainer
from hotlap.scripts.held_loop import HeldLoop
from hotlap.scripts.source import CannotEdit, Source, callee

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Landmarks:
    """Each place is None where the script has no such line, as when a framework does it."""

    loader: Place | None
    optimizer: Place | None
    calls: dict[str, Place | None]
    backwards: tuple[Place | None, ...] = ()
    updates: tuple[Place | None, ...] = ()
    framework: Framework | None = None
    # The call that takes the framework's options.
    options: Place | None = None
    # The statement that runs the loop, and an expression for each model just before it.
    start: Place | None = None
    models: tuple[str, ...] = ()
    # The contents of the files by their paths, as they ran. The script's own comes first.
    files: dict[str, bytes] = field(default_factory=dict)


def landmarks_of(runner: HeldLoop) -> Landmarks:
    finder, frames = runner.finder, runner.frames()
    source = finder.feed.training
    loader = finder.places.get(f"loader {id(source.dataset)}") if source else None
    made = [finder.places.get(f"optimizer {id(each)}") for each in runner.optimizers]
    optimizer = made[0] if made else None
    calls = {name: finder.places.get(f"call {name}") for name in finder.roots}
    backwards, updates = tuple(finder.backward_places), tuple(finder.update_places)
    framework = framework_of(frames)
    options = _options_call(framework) if framework else None
    start, models = _start(frames, list(finder.roots.values()))
    places = filter(None, (loader, optimizer, options, start, *calls.values()))
    paths = [sys.modules["__main__"].__file__ or "", *(place.path for place in places)]
    files = {path: Path(path).read_bytes() for path in paths if Path(path).is_file()}
    return Landmarks(
        loader, optimizer, calls, backwards, updates, framework, options, start, models, files
    )


def _options_call(framework: Framework) -> Place | None:
    """If the user's code has just one."""
    found = set()
    for path, names in users_modules().items():
        with suppress(CannotEdit, OSError):
            calls = Source(Path(path).read_bytes()).calls()
            found |= {Place.at(path, c.lineno) for c in calls if _makes(c, framework, names)}
    return found.pop() if len(found) == 1 else None


def _makes(call: ast.Call, framework: Framework, names: Mapping[str, Any]) -> bool:
    first, *attributes = ast.unparse(call.func).split(".")
    if first not in names:  # imported within a function, if it is a class at all
        return callee(call) == framework.name
    with suppress(Exception):  # any object of the user's may be on the way
        return framework.is_made_by(reduce(getattr, attributes, names[first]))
    return False


def _start(
    frames: Sequence[FrameType], roots: Sequence[nn.Module]
) -> tuple[Place | None, tuple[str, ...]]:
    """In the outermost function that has a name for every model."""
    for frame in frames:
        if is_users_file(path := frame.f_code.co_filename):
            known = dict(_reachable(frame.f_locals))
            if all(id(root) in known for root in roots):
                models = tuple(known[id(root)] for root in roots)
                with suppress(CannotEdit, OSError):
                    source = Source(Path(path).read_bytes())
                    names = {each.partition(".")[0] for each in models}
                    line = _once_after(names, source, frame.f_lineno).lineno
                    return Place.at(path, line), models
    return None, ()


def _reachable(variables: Mapping[str, Any]) -> list[tuple[int, str]]:
    """Each module's id with an expression for it, the shortest last."""
    found = []
    for name, value in variables.items():
        if is_hugging_face_trainer(value) and value.model_init is None:
            name, value = f"{name}.model", value.model
        if isinstance(value, nn.Module):
            for path, part in value.named_modules(prefix=name):
                if all(map(str.isidentifier, path.split("."))):
                    found.append((id(part), path))
    return sorted(found, key=lambda pair: -pair[1].count("."))


def _once_after(names: set[str], source: Source, line: int) -> ast.stmt:
    """The outermost statement around this line that begins after these variables are set."""
    around = source.statements_at(line)
    scopes = [index for index, each in enumerate(around) if isinstance(each, _SCOPES)]
    scope = around[scopes[-1]] if scopes else source.tree
    if not names <= set(_assigned(scope)):  # a function set it, as a global
        raise CannotEdit
    for statement in around[scopes[-1] + 1 if scopes else 0 :]:
        if names.isdisjoint(_assigned(statement)):
            return statement
        if isinstance(statement, ast.For | ast.While):
            break
    raise CannotEdit


def _assigned(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.arg):
            yield child.arg
        elif not isinstance(child, _SCOPES):
            yield from _assigned(child)
