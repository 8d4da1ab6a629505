"""The closure of `optimizer.step(closure)`, as a step pre-hook sees it.

Such a hook runs before the closure, so the gradients of this step don't exist yet.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def around_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[[Callable[[], Any]], Any]
) -> Arguments | None:
    """Arguments with which `step` calls `around(closure)` instead; None if it has no closure."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": partial(around, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(around, args[1]), *args[2:]), kwargs
    return None


def once_gradients_exist(
    args: tuple[Any, ...], kwargs: dict[str, Any], do: Callable[[], None], undo: Callable[[], None]
) -> Arguments | None:
    """`do` now, or else after each call of the closure. The hook must return what this does."""

    def around(closure: Callable[[], Any]) -> Any:
        undo()
        loss = closure()
        do()
        return loss

    changed = around_closure(args, kwargs, around)
    if changed is None:
        do()
    return changed
