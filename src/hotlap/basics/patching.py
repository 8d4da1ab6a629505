"""Replacing functions for the length of a block."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def patch(stack: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Until `stack` closes, `owner.name(...)` calls `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    replace(stack, owner, name, patched)


def replace(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
