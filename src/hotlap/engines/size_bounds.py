"""The input sizes for which an export is right, beyond those that its file declares.

Exporting follows one side of each branch on a size, such as `if length <= 64`, and no format keeps
the condition. So the conditions are kept beside the graph, as text: `input0.shape[1] <= 64`.
"""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from hotlap.errors import BadInput

_SIZE = re.compile(r"input(\d+)\.shape\[(\d+)\]")
# How torch.export names a size of one of `Flat`'s tensors.
_SOURCE = re.compile(r"\[(\d+)\]\.size\(\)\[(\d+)\]$")
_FUNCTIONS = {"math": math, "min": min, "max": max, "abs": abs, "round": round, "float": float}
_ATTRIBUTES = ("shape", "floor", "ceil", "trunc", "sqrt")
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call)
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Subscript, ast.Load)
# What torch.export assumes of any size, without the model's asking.
_ASSUMED_LEAST = 2


def why_outside(bounds: Sequence[str], tensors: Sequence[torch.Tensor]) -> str | None:
    """The first condition that these inputs break, as a reason."""
    if not bounds:
        return None
    return _why_outside(tuple(bounds), tuple(tensor.shape for tensor in tensors))


def size_name(index: int, dim: int) -> str:
    return f"input{index}.shape[{dim}]"


def bounds_of(program: torch.export.ExportedProgram, models_own: bool = False) -> list[str]:
    """What exporting assumed. `models_own` leaves out what PyTorch's operators did."""
    from torch.export.exported_program import _get_shape_env
    from torch.utils._sympy.printers import PythonPrinter

    if (sizes := _get_shape_env(program.graph_module)) is None:
        return []
    names = {
        symbol.name: size_name(*map(int, found.groups()))
        for symbol, sources in sizes.var_to_sources.items()
        if sources and (found := _SOURCE.search(_name_of(sources[0])))
    }
    bounds = []
    for condition, is_own in _conditions(sizes):
        symbols = condition.free_symbols
        if not symbols or any(symbol.name not in names for symbol in symbols):
            continue  # on values, which the graph itself asserts
        if is_own or not (models_own or _excludes_a_short_cut(condition)):
            try:
                text = PythonPrinter().doprint(condition)
                bounds.append(re.sub(r"\bs\d+\b", lambda symbol: names[symbol[0]], text))
                _compiled(bounds[-1])
            except BadInput:  # more than arithmetic, so only the example's sizes are safe
                bounds[-1:] = [f"{names[s.name]} == {sizes.size_hint(s)}" for s in symbols]
    return list(dict.fromkeys(bounds))


def _name_of(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)  # by PyTorch's version


def _conditions(sizes: Any) -> Iterator[tuple[Any, bool]]:
    """Each as sympy's, with whether it may come from the model's own code."""
    import sympy

    pytorch = Path(torch.__file__).parent
    for guard in sizes.guards:
        file = getattr(guard.sloc.framework_loc, "filename", pytorch)
        yield guard.expr, not Path(file).is_relative_to(pytorch)
    for asserts in sizes.deferred_runtime_asserts.values():
        yield from ((each.expr, True) for each in asserts)
    for symbol, limits in sizes.var_to_range.items():
        if limits.lower.is_Integer and limits.lower > _ASSUMED_LEAST:
            yield sympy.Ge(symbol, limits.lower, evaluate=False), False
        if limits.upper.is_Integer:
            yield sympy.Le(symbol, limits.upper, evaluate=False), False


def _excludes_a_short_cut(condition: Any) -> bool:
    """Operators ask whether a size is 1, or a slice is whole, only to choose strides.

    What they do otherwise is right for those sizes too.
    """
    import sympy

    if isinstance(condition, sympy.And | sympy.Or):
        return all(map(_excludes_a_short_cut, condition.args))
    if isinstance(condition, sympy.Gt | sympy.Lt):
        return condition.lts in (0, 1)
    if isinstance(condition, sympy.Ge | sympy.Le):
        return condition.lts in (0, 1, _ASSUMED_LEAST)
    return isinstance(condition, sympy.Ne)


@lru_cache(maxsize=4096)
def _why_outside(bounds: tuple[str, ...], shapes: tuple[torch.Size, ...]) -> str | None:
    inputs = {f"input{index}": SimpleNamespace(shape=shape) for index, shape in enumerate(shapes)}
    for bound in bounds:
        try:
            holds = eval(_compiled(bound), {"__builtins__": {}, **_FUNCTIONS, **inputs})
        except (ArithmeticError, IndexError, NameError):
            holds = False
        if not holds:
            named = sorted({int(index) for index, _ in _SIZE.findall(bound)})
            given = ", ".join(f"input{i} is {list(shapes[i])}" for i in named if i < len(shapes))
            return f"the export is right only where {bound}, and {given}"
    return None


@cache
def _compiled(bound: str) -> CodeType:
    """The text may come from a stored run, so it may hold nothing but arithmetic on sizes."""
    try:
        tree = ast.parse(bound, mode="eval")
    except SyntaxError:
        tree = None
    if tree is None or not all(map(_is_arithmetic, ast.walk(tree))):
        raise BadInput(f"a bound on the model's sizes is not arithmetic: {bound[:80]}")
    return compile(tree, "<size bound>", "eval")


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in _FUNCTIONS or bool(re.fullmatch(r"input\d+", node.id))
    if isinstance(node, ast.Attribute):
        return node.attr in _ATTRIBUTES
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    return isinstance(node, _ARITHMETIC + _OPERATORS)
