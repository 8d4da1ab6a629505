"""Whose code a layer runs. The job's own may read anything, and treat positions differently."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import repeat
from typing import Any

from torch import nn

from hotlap.data.loaders.mentions import is_library


def runs_own_code(part: nn.Module) -> bool:
    """Whether the job wrote its `forward`, or has replaced that of the layer or of its class."""
    return not all(_is_library(_module_of(each)) for each in _unwrapped(_forward_of(part)))


class Forwards:
    """The `forward` that each of some layers has, its own or its class's."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self._parts = list(parts)
        self._attributes = list(map(vars, self._parts))
        self._classes = list(set(map(type, self._parts)))
        self._glimpsed, self._found = self._glimpse(), self.now()

    def hold(self) -> bool:
        if (glimpsed := self._glimpse()) != self._glimpsed:
            if self.now() != self._found:
                return False
            self._glimpsed = glimpsed
        return True

    def now(self) -> list[list[Any]]:
        """hotlap's own wrappers come and go, and don't count."""
        return [_bare(_forward_of(part)) for part in self._parts]

    def _glimpse(self) -> list[Any]:
        """Its loops run in C, since it is taken at every call."""
        own = map(dict.get, self._attributes, repeat("forward"))
        return [*own, *map(getattr, self._classes, repeat("forward"), repeat(None))]


def _forward_of(part: nn.Module) -> Any:
    return vars(part).get("forward") or getattr(type(part), "forward", None)


def _unwrapped(forward: Any) -> Iterator[Any]:
    while forward is not None:
        forward = forward.func if isinstance(forward, partial) else forward
        yield (forward := getattr(forward, "__func__", forward))
        forward = getattr(forward, "__wrapped__", None)


def _bare(forward: Any) -> list[Any]:
    return [each for each in _unwrapped(forward) if not _module_of(each).startswith("hotlap.")]


def _module_of(function: Any) -> str:
    """Not its `__module__`, which `functools.wraps` copies."""
    return str(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__)


@cache
def _is_library(module: str) -> bool:
    # The code that comes with a model from the hub is in `transformers_modules`.
    return module.startswith(("transformers.", "transformers_modules.")) or is_library(module)
