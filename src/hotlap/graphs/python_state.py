"""The Python values that some code can have read, and a quick test that none has changed.

A graph has each such value built in: a dropout rate, a temperature, the address of a weight.
"""

import dis
import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from hotlap.graphs.blame import Blocked, is_tool, is_wrapper
from hotlap.graphs.watching import storage_address
from hotlap.pytorch.calls import SLOT
from hotlap.pytorch.places import Place

PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_MOST_OBJECTS = 100_000
# Larger arrays on the CPU would take too long to compare at each step.
_MOST_COMPARED_BYTES = 2**16
_MISSING = object()
# How callables and descriptors hold on to what they work with.
_HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class _Readings:
    """Values that one function reads. Whole lists are compared in C, since this is at each step."""

    def __init__(self, read: Callable[..., Any], is_same: Callable[[Any, Any], bool]) -> None:
        self._read, self._is_same = read, is_same
        self._columns: list[list[Any]] = []
        self._values: list[Any] = []
        self._names: list[str] = []

    def add(self, name: str, *arguments: Any) -> Any:
        self._columns = self._columns or [[] for _ in arguments]
        for column, argument in zip(self._columns, arguments, strict=True):
            column.append(argument)
        self._names.append(name)
        self._values.append(self._read(*arguments))
        return self._values[-1]

    def changed(self) -> str | None:
        with suppress(LookupError):
            if not self._values or self._are_same(map(self._read, *self._columns)):
                return None
        for index, arguments in enumerate(zip(*self._columns, strict=True)):
            try:
                now, before = self._read(*arguments), self._values[index]
            except LookupError:
                return self._names[index]
            is_equal = type(now) is type(before) and isinstance(now, PLAIN_VALUES) and now == before
            if not (is_equal or self._is_same(now, before)):
                return self._names[index]
            self._values[index] = now
        return None

    def _are_same(self, found: Iterator[Any]) -> bool:
        if self._is_same is operator.eq:
            return list(found) == self._values
        return all(map(self._is_same, found, self._values))


class PythonState:
    """All that can be reached from `roots` and the code's globals, by names that the code has."""

    def __init__(self, code: Mapping[CodeType, dict[str, Any]], roots: Iterable[object]) -> None:
        # Aliases, which also keep each address from being given to another tensor.
        self.tensors: list[torch.Tensor] = []
        self._code = code
        self._names = {name for each in code for name in _mentions(each).attributes} - {SLOT}
        self._computes_names = any(
            {"getattr", "setattr", "vars"} & _mentions(each).variables
            for each, variables in code.items()
            if not is_tool(variables.get("__name__"))
        )
        self._items = _Readings(operator.getitem, operator.is_)
        self._attributes = _Readings(getattr, operator.is_)
        self._lengths = _Readings(len, operator.eq)
        self._addresses = _Readings(storage_address, operator.eq)
        self._offsets = _Readings(torch.Tensor.storage_offset, operator.eq)
        self._contents = _Readings(_content, operator.eq)
        self._pending: deque[tuple[str, Any]] = deque(("", root) for root in roots)
        for each, variables in code.items():
            module = variables.get("__name__")
            if not is_tool(module) or module == "torch.nn.modules.module":  # for global hooks
                self._entries(variables, _mentions(each).variables & variables.keys())
        seen: dict[int, object] = {}
        while self._pending:
            name, found = self._pending.popleft()
            if not isinstance(found, PLAIN_VALUES) and id(found) not in seen:
                seen[id(found)] = found
                self._visit(name, found)
            if len(seen) > _MOST_OBJECTS:
                raise Blocked(self._about(name, "is too large to be watched for changes"))

    def change(self) -> str | None:
        """A description of what has changed, if anything has."""
        of_tensors = (self._addresses, self._offsets, self._contents)
        for readings in (self._items, self._attributes, self._lengths, *of_tensors):
            if (name := readings.changed()) is not None:
                return self._about(name, "keeps changing in Python")
        return None

    def _visit(self, name: str, found: Any) -> None:
        """`name` is the variable or attribute through which it was reached."""
        if isinstance(found, torch.Tensor):
            self._visit_tensor(name, found)
        elif isinstance(found, np.ndarray):
            if found.nbytes <= _MOST_COMPARED_BYTES:
                self._contents.add(name, found)
        elif isinstance(found, np.random.Generator | np.random.RandomState):
            self._contents.add(name, found)
        elif isinstance(found, FunctionType):
            self._visit_function(name, found)
        elif isinstance(found, ModuleType):
            if not (is_tool(found.__name__) or is_wrapper(found.__name__)):
                self._entries(vars(found), self._names & vars(found).keys())
        elif isinstance(found, type):
            for kind in found.__mro__:
                if not (is_tool(kind.__module__) or is_wrapper(kind.__module__)):
                    self._entries(vars(kind), self._names & vars(kind).keys())
        elif type(found) in _HOLDERS:
            self._pending += ((name, getattr(found, part)) for part in _HOLDERS[type(found)])
        elif isinstance(found, Iterator):
            raise Blocked(self._about(name, "is a file or an iterator"))
        elif not is_wrapper(type(found).__module__):
            self._visit_items(name, found)
            self._visit_attributes(name, found)

    def _visit_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided:
            raise Blocked(self._about(name, "is a sparse tensor"))
        self.tensors.append(tensor.data)
        self._addresses.add(name, tensor)
        self._offsets.add(name, tensor)
        self._attributes.add("requires_grad", tensor, "requires_grad", None)
        if tensor.requires_grad and tensor.is_leaf:
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                self._attributes.add(name, tensor, hooks, None)
        if _is_read_by_host(tensor) and tensor.nbytes <= _MOST_COMPARED_BYTES:
            self._contents.add(name, tensor)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        if is_tool(module := function.__globals__.get("__name__")) or is_wrapper(module):
            # A decorator, such as torch.no_grad(), has the job's own function inside.
            self._pending.append((name, getattr(function, "__wrapped__", None)))
            return
        if function.__code__ not in self._code:
            return
        self._pending += ((name, each) for each in (function.__defaults__, function.__kwdefaults__))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for variable, cell in cells:
            with suppress(ValueError):  # it has no value yet
                self._pending.append((variable, cell.cell_contents))
                self._attributes.add(variable, cell, "cell_contents", None)

    def _visit_items(self, name: str, found: Any) -> None:
        if isinstance(found, tuple | set | frozenset):
            self._pending += ((name, item) for item in found)
        if isinstance(found, set):
            (self._contents if found else self._lengths).add(name, found)
        elif isinstance(found, dict | list | deque):
            self._lengths.add(name, found)
            is_modules = name in ("_parameters", "_buffers", "_modules")
            for key in list(found) if isinstance(found, dict) else range(len(found)):
                label = str(key) if is_modules else name
                self._pending.append((label, self._items.add(label, found, key)))

    def _visit_attributes(self, name: str, found: Any) -> None:
        kind = type(found)
        self._pending.append((name, kind))
        if isinstance(own := getattr(found, "__dict__", None), dict):
            values = (*PLAIN_VALUES, torch.Tensor) if self._computes_names else ()
            unnamed = {key for key, value in own.items() if isinstance(value, values)} - {SLOT}
            self._entries(own, self._names & own.keys() | unnamed)
            self._lengths.add(name or kind.__name__, own)
        for slot in self._names.intersection(getattr(kind, "__slots__", ())):
            if isinstance(getattr(kind, slot, None), MemberDescriptorType):
                self._pending.append((slot, self._attributes.add(slot, found, slot, _MISSING)))

    def _entries(self, variables: Mapping[str, Any], names: Iterable[str]) -> None:
        self._pending += ((name, self._items.add(name, variables, name)) for name in sorted(names))

    def _about(self, name: str, trouble: str) -> str:
        lines = [
            Place.at(code.co_filename, line)
            for code, variables in self._code.items()
            if not is_tool(variables.get("__name__"))
            if (line := _mentions(code).lines.get(name))
        ]
        return f"{lines[0]} uses `{name}`, which {trouble}" if lines else f"`{name}` {trouble}"


class _Mentions(NamedTuple):
    variables: set[str]
    attributes: set[str]
    # Of each name, the line that assigns to it, or else the first that reads it.
    lines: dict[str, int]


@cache
def _mentions(code: CodeType) -> _Mentions:
    # Python calls these without their being named.
    found = _Mentions(set(), {"__call__", "__getattr__", "__getitem__", code.co_name}, {})
    for instruction in dis.get_instructions(code):
        name, kind = instruction.argval, instruction.opname
        if not (isinstance(name, str) and name.isidentifier()) or "FAST" in kind:
            continue
        (found.variables if "GLOBAL" in kind else found.attributes).add(name)
        line = instruction.positions and instruction.positions.lineno
        if line and (name not in found.lines or kind.startswith("STORE")):
            found.lines[name] = line
    return found


def _is_read_by_host(tensor: torch.Tensor) -> bool:
    """A kernel gets a scalar that is on the CPU as a number, not as an address."""
    return tensor.is_cpu


def _content(found: Any) -> object:
    if isinstance(found, torch.Tensor):
        return found.tolist()
    return frozenset(found) if isinstance(found, set) else pickle.dumps(found)
