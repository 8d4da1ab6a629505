"""Versions of functions and classes that call another activation."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from hotlap.errors import Unavailable
from hotlap.knobs.layers.swapping.bytecode import Calls, calls_in
from hotlap.knobs.layers.swapping.stand_ins import FUNCTIONS, Function, is_activation_function

_ORIGINAL = "_class_before_swap"


def swapped_function(function: FunctionType, calls: Calls, choice: str) -> Function:
    """Rebinding is free at run time and can be scripted, but works on a snapshot of the globals."""
    if calls.indirect or calls.uses_global_state:
        return _intercepted(function, choice)
    return _rebound(function, calls.named, choice)


@cache
def swapped_class(cls: type, choice: str) -> tuple[type[nn.Module], int]:
    """A subclass whose `forward` calls the new activation, and in how many places.

    A class, not methods on the instance: TorchScript reuses what it compiled for a class.
    """
    found = _reachable_methods(cls)
    methods: dict[str, Any] = {}
    for name, calls in found.items():
        if calls.count:
            method = swapped_function(getattr(cls, name), calls, choice)
            is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
            methods[name] = staticmethod(method) if is_static else method
            if refusal := getattr(method, "__prepare_scriptable__", None):
                methods["__prepare_scriptable__"] = refusal
    used = {name for calls in found.values() for name in calls.on_self}
    held = [name for name in used if is_activation_function(getattr(cls, name, None))]
    methods |= {name: staticmethod(FUNCTIONS[choice][getattr(cls, name)]) for name in held}
    if not methods:
        return cls, 0

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_instance, (cls, choice), self.__getstate__()

    identity = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, _ORIGINAL: cls}
    subclass = type(cls.__name__, (cls,), {**methods, **identity, "__reduce_ex__": reduce})
    return subclass, len(held) + sum(calls.count for calls in found.values())


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get(_ORIGINAL, type(module))


def _new_instance(cls: type, choice: str) -> nn.Module:
    return object.__new__(swapped_class(cls, choice)[0])


def _reachable_methods(cls: type[nn.Module]) -> dict[str, Calls]:
    found: dict[str, Calls] = {}
    pending = {"forward"}
    while pending:
        name = pending.pop()
        method = getattr(cls, name, None)
        if name in found or not inspect.isfunction(method):
            continue
        seen: set[object] = set()
        calls = found[name] = calls_in(method, seen)
        for parent in cls.__mro__[1:]:
            for inherited in [vars(parent).get(other) for other in calls.on_super]:
                if inspect.isfunction(inherited):
                    calls.add_indirect(calls_in(inherited, seen))
        pending |= calls.on_self
    return found


def _rebound(function: FunctionType, paths: list[tuple[str, ...]], choice: str) -> Function:
    """The same code, seeing copies of `F` and `torch` in which the activations are replaced."""
    scope = dict(function.__globals__)
    scope.pop("__name__", None)  # given this, Dynamo would read the real module's globals
    for *modules, name in set(paths):
        old, new = function.__globals__, scope
        for module in modules:
            if new[module] is old[module]:
                new[module] = ModuleType("swapped")
                vars(new[module]).update(vars(old[module]), __name__="swapped")
            old, new = vars(old[module]), vars(new[module])
        new[name] = FUNCTIONS[choice][old[name]]
    code = function.__code__.replace()  # Dynamo caches by code object
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, function.__closure__)
    for detail in ("__module__", "__qualname__", "__kwdefaults__", "__annotations__"):
        setattr(copy, detail, getattr(function, detail))
    vars(copy).update(vars(function))
    return copy


class _Intercepting(TorchFunctionMode):
    def __init__(self, choice: str) -> None:
        super().__init__()
        self.choice = choice

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for old, new in FUNCTIONS[self.choice].items():
            if func is old:
                return new(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _intercepted(function: FunctionType, choice: str) -> Function:
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        with _Intercepting(choice):
            return function(*args, **kwargs)

    def refuse(*_: object) -> None:
        raise Unavailable(
            f"TorchScript would compile {function.__qualname__} with its old activation. "
            "Trace the model instead, or make that activation a module"
        )

    # Not functools.wraps, which would lead TorchScript to the original's source.
    intercepted.__name__ = function.__name__
    vars(intercepted).update(
        __signature__=inspect.signature(function), __prepare_scriptable__=refuse
    )
    return intercepted
