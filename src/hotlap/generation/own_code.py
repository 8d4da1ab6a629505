"""Whose code a layer runs. The job's own may read anything, and treat positions differently."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

from torch import nn

from hotlap.data.loaders.mentions import is_library


def runs_own_code(part: nn.Module) -> bool:
    """Whether the job wrote its `forward`, or has replaced that of the layer or of its class."""
    return not all(_is_library(_module_of(each)) for each in _unwrapped(_forward_of(part)))


class Forwards:
    """The `forward` that each of some layers has now."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        self._parts = list(parts)
        self._found = list(map(_forward_of, self._parts))

    def hold(self) -> bool:
        """hotlap's own wrappers come and go, and don't count."""
        before, self._found = self._found, list(map(_forward_of, self._parts))
        return before == self._found or [*map(_bare, before)] == [*map(_bare, self._found)]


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
