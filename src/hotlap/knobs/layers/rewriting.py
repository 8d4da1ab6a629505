"""What the knobs share that compute some of PyTorch's functions in another way."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hotlap.frozen.skipping import may_be_skipped

# Takes a function's arguments, and returns None to leave the call as it is.
Rewrite = Callable[..., Any]
Rewrites = Mapping[Callable[..., Any], Rewrite]


class Rewriting(TorchFunctionMode):
    """It keeps nothing from one call to the next, so it can be entered at any time."""

    def __init__(self, rewrites: Rewrites) -> None:
        self.rewrites = dict(rewrites)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self.rewrites or not may_rewrite():
            return func(*args, **kwargs)
        # Other operators in its place would end the frozen part, and leave the rest to be computed.
        if not torch.compiler.is_compiling() and may_be_skipped((args, kwargs)):
            return func(*args, **kwargs)
        found = self.rewrites[func](*args, **kwargs)
        return func(*args, **kwargs) if found is None else found


def may_rewrite() -> bool:
    """Not under torch.func, nor in a checkpoint, which runs the plain code again for backward."""
    return torch.compiler.is_compiling() or not (
        torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
    )


def source_lines(*parts: Callable[..., object]) -> tuple[str, ...]:
    """The definitions of these functions and classes, as a user's plain code."""
    lines = (line.rstrip() for part in parts for line in inspect.getsourcelines(part)[0])
    return ("from typing import Any", *lines)
