"""The table of operators and kernels."""

import re
from collections.abc import Sequence

from hotlap.report import text
from hotlap.report.document import Cell, Section, Table
from hotlap.report.repeats import folded_names
from hotlap.results.profile import Layer, Operator

_BRIEF_ROWS = 8
_LONGEST_NAME = 52
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
# PyTorch's kernels are a few generic loops, told apart only by a functor in their templates.
_FUNCTOR = re.compile(r"\w*Functor\w*|\w+_kernel_cuda|\w+_kernel_impl|\w+Ops\b|cutlass_\w+")


def operator_sections(operators: Sequence[Operator], layers: Sequence[Layer] = ()) -> list[Section]:
    if not operators:
        return []
    return [
        Section("Operators", [operator_table(operators[:_BRIEF_ROWS], layers)], only="terminal"),
        Section("Operators", [operator_table(operators, layers)], only="html"),
    ]


def operator_table(operators: Sequence[Operator], layers: Sequence[Layer] = ()) -> Table:
    def sources(operator: Operator) -> str:
        paths = dict.fromkeys(names.get(path, path) for path in list(operator.layers)[:3])
        return ", ".join(map(text.layer_name, paths))

    names = folded_names(layers)
    longest = max((operator.own_seconds for operator in operators), default=0) or 1
    rows: list[list[Cell | str]] = [
        [
            Cell(f"{short_kernel_name(each.name)} (kernel)", full=each.name)
            if each.kernel
            else each.name,
            f"{each.calls:,.0f}",
            Cell(text.duration(each.own_seconds), bar=each.own_seconds / longest),
            text.duration(each.total_seconds),
            sources(each),
        ]
        for each in operators
    ]
    return Table(["Operator", "Calls", "Own", "Total", "Mostly from"], "lrrrl", rows)


def short_kernel_name(name: str) -> str:
    """A C++ signature's function, without its namespaces, templates and arguments."""
    if "::" in name or name.startswith("void "):
        bare, removed = name, 1
        while removed:
            bare, removed = _INNERMOST_BRACKETS.subn("", bare)
        function = bare.removeprefix("void ").rpartition("::")[2].strip() or name
        functors = _FUNCTOR.findall(name.partition("<")[2])
        generic = ("gpu_kernel_impl", "UnaryFunctor", "BinaryFunctor", "TensorListFunctor")
        telling = [each for each in functors if not any(word in each for word in generic)]
        name = f"{function}<{telling[0]}>" if telling else function
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
    return name
