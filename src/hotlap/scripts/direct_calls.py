"""Seeing `model.forward(x)` as a call of the model, in code that is written that way."""

import inspect
import linecache
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from hotlap.pytorch.calls import has_hooks
from hotlap.pytorch.places import is_users_file, users_modules
from hotlap.scripts.patches import patch

DIRECT_CALL = re.compile(r"(?<!super\(\))(?<!, self\))\.forward\(")


def watch_direct_calls(stack: ExitStack, is_passive: Callable[[], bool]) -> None:
    """Until `stack` closes. No class is touched unless the user's code has such a call."""
    read: dict[str, bool] = {}
    modules_seen = 0

    def make(init: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        nonlocal modules_seen
        init(module, *args, **kwargs)
        if is_passive():
            return
        if modules_seen != len(sys.modules):
            modules_seen = len(sys.modules)
            for path in users_modules().keys() - read.keys():
                read[path] = any(map(DIRECT_CALL.search, linecache.getlines(path)))
        if any(read.values()):
            owner: Any = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
            is_layer = owner.__module__.startswith("torch.") and owner is not nn.Sequential
            if not is_layer and inspect.isfunction(forward := vars(owner)["forward"]):
                owner.forward = _Forward(forward, is_passive)
                stack.callback(setattr, owner, "forward", forward)

    patch(stack, nn.Module, "__init__", make)


class _Forward:
    """A class's `forward`. It is the plain one, except to a line of the user's that calls it."""

    def __init__(self, function: Any, is_passive: Callable[[], bool]) -> None:
        self._function, self._is_passive = function, is_passive

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None or type(module).forward is not self._function:  # as through super()
            return self._function.__get__(module, kind)
        if not self._is_passive():
            caller = sys._getframe(1)
            path = caller.f_code.co_filename
            is_call = DIRECT_CALL.search(linecache.getline(path, caller.f_lineno))
            # Calling the module would run its hooks, which the user's line leaves out.
            if is_call and is_users_file(path) and not has_hooks(module):
                return partial(nn.Module.__call__, module)
        return vars(module).get("forward") or self._function.__get__(module, kind)

    # With these it is asked even where the module has a `forward` of its own, as in a profile.

    def __set__(self, module: nn.Module, forward: Any) -> None:
        vars(module)["forward"] = forward

    def __delete__(self, module: nn.Module) -> None:
        if vars(module).pop("forward", None) is None:
            raise AttributeError("forward")
