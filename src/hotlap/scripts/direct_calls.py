"""Seeing `model.forward(x)` as a call of the model, in code that is written that way."""

import linecache
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper, wraps
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from hotlap.basics.patching import patch, replace
from hotlap.pytorch.calls import REPLACES, Forward, has_hooks
from hotlap.pytorch.places import is_users_file, users_modules

DIRECT_CALL = re.compile(r"(?<!super\(\))(?<!, self\))\.forward\(")
_IS_DIRECT = "is_direct_call"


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
            forward = vars(owner)["forward"]
            if not (is_layer or hasattr(forward, _IS_DIRECT)) and isinstance(forward, FunctionType):
                replace(stack, owner, "forward", _redirecting(forward, is_passive))

    patch(stack, nn.Module, "__init__", make)


def still_redirected(module: nn.Module, forward: Forward) -> Forward:
    """For a wrapper that goes in the module's own `forward`, where it hides that of the class."""
    is_direct = getattr(type(module).forward, _IS_DIRECT, None)
    if is_direct is None:
        return forward

    @wraps(forward)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not is_direct(module):
            return forward(*args, **kwargs)
        return _call(module, *args, **kwargs)

    return redirected


def _redirecting(plain: FunctionType, is_passive: Callable[[], bool]) -> FunctionType:
    def is_direct(module: nn.Module) -> bool:
        if is_passive() or type(module).forward is not made:
            return False
        caller = sys._getframe(2)
        path, own = caller.f_code.co_filename, vars(module).get("forward")
        # Calling the module would also run its hooks, or run a wrapper of the user's again.
        does_more = has_hooks(module) or (own is not None and getattr(own, REPLACES, own))
        is_call = DIRECT_CALL.search(linecache.getline(path, caller.f_lineno))
        return bool(is_call) and is_users_file(path) and not does_more

    # TorchScript looks up the names in the source of `plain` among this function's globals. So
    # it gets those of `plain`, and can use none of its own.
    in_compiler, call_module = is_compiling, _call

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if in_compiler() or not is_direct(self):
            return plain(self, *args, **kwargs)
        return call_module(self, *args, **kwargs)

    # With code of its own, or all classes would share one limit on recompiling.
    made = FunctionType(forward.__code__.replace(), plain.__globals__, closure=forward.__closure__)
    update_wrapper(made, plain)
    setattr(made, _IS_DIRECT, is_direct)
    return made


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Past a `__call__` of the model's own, which may be what called `forward`."""
    return nn.Module.__call__(module, *args, **kwargs)
