"""Finding the activations that a function calls, without running it or needing its source."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from hotlap.knobs.layers.swapping.stand_ins import FUNCTION_NAMES, is_activation_function, is_gate

_NOT_SEARCHED = {"torch", *sys.stdlib_module_names}


@dataclass
class Calls:
    # Through a global name, such as ("F", "relu"), once for each place.
    named: list[tuple[str, ...]] = field(default_factory=list)
    # Any other way: `x.relu()`, a closure, a helper function.
    indirect: int = 0
    on_self: set[str] = field(default_factory=set)
    on_super: set[str] = field(default_factory=set)
    uses_global_state: bool = False

    @property
    def count(self) -> int:
        return len(self.named) + self.indirect

    def add_indirect(self, other: "Calls") -> None:
        self.indirect += other.count
        self.on_self |= other.on_self
        self.on_super |= other.on_super


def calls_in(function: FunctionType, seen: set[object] | None = None) -> Calls:
    calls, seen = Calls(), set() if seen is None else seen
    if function in seen or is_gate(function.__name__):
        return calls
    seen.add(function)
    if inspect.isfunction(wrapped := getattr(function, "__wrapped__", None)):
        calls.add_indirect(calls_in(wrapped, seen))
    if str(function.__globals__.get("__name__")).partition(".")[0] in _NOT_SEARCHED:
        return calls
    enclosed = _enclosed(function)
    for kind, name, *attributes in _chains(function.__code__):
        if name == "self":
            calls.on_self.update(attributes[:1])
            continue
        if not name and "super" in function.__code__.co_names:
            calls.on_super.update(attributes[:1])
        is_global = kind.endswith("_GLOBAL")
        thing = (function.__globals__ if is_global else enclosed).get(name)
        if is_global and name not in function.__builtins__:  # type: ignore[attr-defined]
            calls.uses_global_state |= not (callable(thing) or inspect.ismodule(thing))
        path = [name]
        while attributes and isinstance(thing, ModuleType):
            path.append(attributes.pop(0))
            thing = vars(thing).get(path[-1])
        if is_activation_function(thing) and is_global:
            calls.named.append(tuple(path))
        elif is_activation_function(thing):
            calls.indirect += 1
        elif inspect.isfunction(thing):
            calls.add_indirect(calls_in(thing, seen))
        elif attributes and attributes[-1].rstrip("_") in FUNCTION_NAMES:
            calls.indirect += 1
    return calls


def _enclosed(function: FunctionType) -> dict[str, Any]:
    """The values that local names are known to have: defaults, and the closure."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    values = {name: parameter.default for name, parameter in parameters.items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _chains(code: CodeType) -> Iterator[list[str]]:
    """Each `name.a.b` as [opcode, name, a, b]. The name is empty after any other expression."""
    chain = ["", ""]
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            yield chain
            chain = ["", ""]
            if step.opname == "LOAD_SUPER_ATTR":
                chain.append(step.argval)
            elif any(part in step.opname for part in ("LOAD_FAST", "LOAD_DEREF", "_GLOBAL")):
                # From Python 3.13 one instruction can name two locals.
                chain = [
                    step.opname,
                    step.argval[-1] if type(step.argval) is tuple else step.argval,
                ]
    yield chain
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)
