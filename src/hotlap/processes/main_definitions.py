"""Getting the caller's `__main__` classes and functions to and from a worker's own children.

A worker has copies of them, which pickle can't find by name. Loader workers that aren't forked
need the data set's class, and a batch's class has to come back from any.
"""

from functools import cache
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def send_by_value() -> None:
    ForkingPickler.reducer_override = _reduced  # type: ignore[method-assign, assignment]


def _reduced(_: ForkingPickler, value: Any) -> Any:
    # A lambda or a local class fails in the user's own process, so it should fail here too.
    is_definition = isinstance(value, type | FunctionType)
    if is_definition and value.__module__ == "__main__" and "<" not in value.__qualname__:
        return _loaded, (_dumped(value),)
    return NotImplemented


@cache
def _dumped(definition: Any) -> bytes:
    content: bytes = cloudpickle.dumps(definition)
    return content


@cache
def _loaded(content: bytes) -> Any:
    send_by_value()  # this may be a new interpreter
    return cloudpickle.loads(content)
