"""How many steps a script will take, read from the loops that it is held in."""

import ast
import inspect
import linecache
import math
from collections.abc import Iterator, Sized
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from hotlap.pytorch.places import callers
from hotlap.scripts.source import callee

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Calls that keep the length of their first argument, and calls that are safe to make again.
_WRAPPERS = ("enumerate", "reversed", "tqdm", "track", "zip")
_HARMLESS = ("range", "trange", "len", "min", "max", "int", "ceil", "size", "split", "DataLoader")


class _Unknown(Exception):
    pass


def planned_steps(
    frame: FrameType | None, epoch_steps: int | None, is_over_tokens: bool = False
) -> int | None:
    """None unless each loop around the step has a known length, and no later loop takes steps.

    With `is_over_tokens` the innermost loop is a generation, and so all of it is one step.
    """
    lengths: list[int] = []
    is_unknown, framework = False, None
    with_loops = (each for each in callers(frame) if _scope_and_loops(each)[1])
    over_tokens = next(with_loops, None) if is_over_tokens else None
    for each in callers(frame):
        package = each.f_globals.get("__name__", "").partition(".")[0]
        if steps := _planned_by_framework(each.f_locals.get("self")):
            lengths, is_unknown, framework = [steps], False, package
        elif package != framework:
            try:
                loops = _loops_around(each, each is over_tokens)
                lengths += [_length(loop, each, epoch_steps) for loop in loops]
            except _Unknown:
                is_unknown = True
    return math.prod(lengths) if lengths and not is_unknown else None


def _planned_by_framework(owner: Any) -> int | None:
    """Hugging Face's and Lightning's trainers have worked it out."""
    steps = getattr(getattr(owner, "state", None), "max_steps", None)
    steps = steps or getattr(owner, "estimated_stepping_batches", None)
    return steps if isinstance(steps, int) and steps > 0 else None


def _scope_and_loops(frame: FrameType) -> tuple[ast.AST | None, list[ast.AST]]:
    code = frame.f_code
    source = "".join(linecache.getlines(code.co_filename))
    if not source or code.co_name.endswith(("comp>", "expr>", "lambda>")):
        return None, []
    around: list[ast.AST] = [ast.parse(source)]
    inner = around[:]
    while inner:
        inner = [node for node in ast.iter_child_nodes(inner[0]) if _holds(node, frame.f_lineno)]
        around = inner[:1] if inner and isinstance(inner[0], ast.FunctionDef) else around + inner
    kinds = ast.For, ast.While, *_COMPREHENSIONS
    return around[0], [node for node in around if isinstance(node, kinds)]


def _loops_around(frame: FrameType, without_innermost: bool) -> Iterator[ast.expr]:
    """What they iterate over."""
    (scope, loops), at = _scope_and_loops(frame), inspect.getframeinfo(frame, context=0).positions
    if not (scope and at):
        return
    if _is_called_again(scope, loops[0] if loops else None, at):
        raise _Unknown
    for loop in loops[:-1] if without_innermost else loops:
        if isinstance(loop, _COMPREHENSIONS):
            yield from (generator.iter for generator in loop.generators)
        elif isinstance(loop, ast.For) and not _may_end_early(loop):
            yield loop.iter
        else:
            raise _Unknown


def _holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _may_end_early(loop: ast.For) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))


def _is_called_again(scope: ast.AST, loop: Any, at: Any) -> bool:
    """As when a warm-up comes before the real loop, or a head is trained before the rest."""
    calls = [node for node in ast.walk(scope) if isinstance(node, ast.Call)]
    end = (at.end_lineno, at.end_col_offset)
    running = {ast.dump(c.func) for c in calls if (c.end_lineno, c.end_col_offset) == end}
    after = loop.end_lineno if loop else at.end_lineno
    return any(call.lineno > after and ast.dump(call.func) in running for call in calls)


def _length(iterable: ast.expr, frame: FrameType, epoch_steps: int | None) -> int:
    while isinstance(iterable, ast.Call) and callee(iterable) in _WRAPPERS and iterable.args:
        iterable = iterable.args[0]
    if isinstance(iterable, ast.Call) and callee(iterable) == "trange":
        iterable = ast.Call(ast.Name("range"), iterable.args, [])
    if any(isinstance(n, ast.Call) and callee(n) not in _HARMLESS for n in ast.walk(iterable)):
        raise _Unknown
    try:
        # The script's own expression, in a contained worker that is about to end.
        value: Sized = eval(ast.unparse(iterable), {**frame.f_globals, **frame.f_locals})
        length = len(value)
    except Exception:
        raise _Unknown from None
    # With accumulation, an epoch has fewer steps than batches.
    return epoch_steps if epoch_steps and isinstance(value, DataLoader) else length
