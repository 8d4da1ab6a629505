"""A recipe as a patch to the user's script.

It is plain PyTorch where every setting has a short form that needs no guard, and a certain place
in the source. Otherwise it adds a call of `hotlap.use`.
"""

import ast
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.pytorch.places import Place
from hotlap.recipe import Value
from hotlap.results.schema import Patch
from hotlap.scripts.changes import Changes, changes_for
from hotlap.scripts.edits import use_lines
from hotlap.scripts.landmarks import Landmarks
from hotlap.scripts.source import CannotEdit, Source

_UNGUARDED = {"threads", "allocator", "cudnn_autotune", "tf32", "workers", "prefetch", "pin_memory"}
_UNGUARDED |= {"fused_optimizer", "amp", "channels_last"}
# How many arguments may be given by position, before any that is set here.
_LOADERS_FIRST, _OPTIMIZERS_FIRST, _OPTIONS_FIRST = 5, 8, 1
_WRAPPER = "in_mixed_precision"
_WRAPPING = """

def {name}(model):
    def call(*args, **kwargs):
        with {around}:
            output = model(*args, **kwargs)
        widened = lambda t: t.float() if t.dtype in (torch.bfloat16, torch.float16) else t
        return torch.utils._pytree.tree_map_only(torch.Tensor, widened, output)

    return call
"""


def script_patch(
    recipe: Mapping[str, Value], situation: Situation, found: Landmarks
) -> Patch | None:
    names = {knob.name for knob in registry.switched_on(recipe)}
    # For inference, compile builds the weights in, and then it takes a guard to notice an edit.
    is_unguarded = names <= _UNGUARDED | ({"compile"} if situation.mode == "train" else set())
    changes = changes_for(recipe, situation, found)
    with suppress(CannotEdit):
        if changes and is_unguarded:
            editor = _Editor(found)
            editor.make(changes, situation)
            return editor.patch(uses_hotlap=False)
    with suppress(CannotEdit):
        editor = _Editor(found)
        editor.add_at_top(next(iter(found.files), ""), ["", *use_lines(recipe, situation)])
        return editor.patch(uses_hotlap=True)
    return None


class _Editor:
    def __init__(self, found: Landmarks) -> None:
        self._found = found
        self._sources: dict[str, Source] = {}

    def make(self, changes: Changes, situation: Situation) -> None:
        found, lines = self._found, [*changes.process, *changes.models]
        is_only_advice = any(line.startswith("#") for line in lines)
        if is_only_advice or changes.is_scaled or changes.after_optimizer:
            raise CannotEdit
        if lines:
            self._add_before_loop(lines, changes.imports)
        if changes.loader:
            idle = changes.loader.get("num_workers") == "0"
            clashing = ("persistent_workers", "prefetch_factor", "timeout") * idle
            self._set(found.loader, "DataLoader", changes.loader, _LOADERS_FIRST, clashing)
        if changes.optimizer:
            if situation.optimizers > 1:
                raise CannotEdit
            name = str(situation.optimizer)
            self._set(found.optimizer, name, changes.optimizer, _OPTIMIZERS_FIRST, ("foreach",))
        if changes.options and found.framework:
            idle = changes.options.get("dataloader_num_workers") == "0"
            clashing = ("dataloader_persistent_workers", "dataloader_prefetch_factor") * idle
            name = found.framework.name
            self._set(found.options, name, changes.options, _OPTIONS_FIRST, clashing)
        if changes.around_calls:
            self._wrap_calls(", ".join(changes.around_calls))

    def add_at_top(self, path: str, lines: list[str]) -> None:
        """After the imports around torch's, since variables may have to be set before those."""
        source = self._source(path)
        body = source.tree.body
        packages = [_packages(statement) for statement in body]
        others = [index for index, each in enumerate(packages) if each - sys.stdlib_module_names]
        if not others:
            raise CannotEdit
        last = next((index for index in others if "torch" in packages[index]), others[0])
        while last + 1 < len(body) and packages[last + 1]:
            last += 1
        if last + 1 < len(body) and body[last + 1].lineno == body[last].end_lineno:
            raise CannotEdit
        source.insert_after(body[last], lines)

    def patch(self, uses_hotlap: bool) -> Patch | None:
        if not self._sources:
            return None
        paths = {Path(path).resolve(): source for path, source in self._sources.items()}
        folder = Path(os.path.commonpath([path.parent for path in paths]))
        diffs = (source.diff(path.relative_to(folder).as_posix()) for path, source in paths.items())
        return Patch(diff="".join(diffs), folder=str(folder), uses_hotlap=uses_hotlap)

    def _add_before_loop(self, lines: list[str], imports: list[str]) -> None:
        """As with a recipe, that is after the script's own settings."""
        if (start := self._found.start) is None:
            raise CannotEdit
        source, added = self._source(start.path), ast.parse("\n".join(lines)).body
        if any(source.mentions(each.name) for each in added if isinstance(each, ast.FunctionDef)):
            raise CannotEdit
        self._import(start.path, [*imports, *["torch"] * any("torch." in line for line in lines)])
        around = source.statements_at(start.line)
        source.insert_before(next(each for each in around if each.lineno == start.line), lines)

    def _set(
        self,
        place: Place | None,
        name: str,
        values: dict[str, str],
        positional: int,
        clashing: tuple[str, ...],
    ) -> None:
        if place is None:
            raise CannotEdit
        source = self._source(place.path)
        if any(map(source.mentions, clashing)):
            raise CannotEdit
        source.set_keywords(source.call_at(place.line, name), values, positional)

    def _wrap_calls(self, around: str) -> None:
        """Every call that is written as the one that was seen, so validation too."""
        written: dict[str, set[str]] = {}
        for name, place in self._found.calls.items():
            assert place
            call = self._source(place.path).call_at(place.line, name)
            written.setdefault(place.path, set()).add(ast.unparse(call.func))
        for path, models in written.items():
            source = self._source(path)
            if source.mentions(_WRAPPER):
                raise CannotEdit
            self._import(path, ["torch"])
            self.add_at_top(path, _WRAPPING.format(name=_WRAPPER, around=around).split("\n"))
            for call in source.calls():
                if ast.unparse(call.func) in models:
                    source.replace(call.func, f"{_WRAPPER}({source.text_of(call.func)})")

    def _import(self, path: str, names: list[str]) -> None:
        present = {ast.unparse(statement) for statement in self._source(path).tree.body}
        if missing := [line for name in names if (line := f"import {name}") not in present]:
            self.add_at_top(path, missing)

    def _source(self, path: str) -> Source:
        if path not in self._found.files:
            raise CannotEdit
        if path not in self._sources:
            self._sources[path] = Source(self._found.files[path])
        return self._sources[path]


def _packages(statement: ast.stmt) -> set[str]:
    """Those that it imports."""
    if isinstance(statement, ast.Import):
        return {alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.ImportFrom):
        return {(statement.module or ".").partition(".")[0]}
    return set()
