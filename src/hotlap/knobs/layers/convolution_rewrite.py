"""What the knobs share that compute some convolutions in another way."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotlap.knobs.base import NO_EFFECT, Knob, Role
from hotlap.knobs.layers.gradient_layout import keep_gradients_contiguous
from hotlap.pytorch.calls import Forward

# Takes the arguments of torch.conv2d, and returns None to leave the convolution as it is.
Rewrite = Callable[..., torch.Tensor | None]

# The second is how a saved .pt2 file calls it.
_CONVOLUTIONS = (torch.conv2d, torch.ops.aten.conv2d.default)
_DEFAULTS: Any = (None, 1, 0, 1, 1)  # bias, stride, padding, dilation and groups


class ConvolutionRewrite(Knob):
    """It decides at each call and leaves the weights whole, so any size and checkpoint fit."""

    role = Role.KERNELS
    order = 55  # inside compile
    rewrite: ClassVar[Rewrite]
    # For reading back: what was done to the convolutions, and why it was done to none.
    what_it_does: ClassVar[str]
    why_idle: ClassVar[str]

    def on_process(self) -> None:
        self._rewritten: set[int] = set()

    def on_model(self, model: nn.Module) -> None:
        if self.context.mode == "train":
            keep_gradients_contiguous(model.parameters(), frozen_too=True)

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        mode = Rewriting(type(self).rewrite, self._rewritten)

        def rewritten_forward(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                keep_gradients_contiguous((*args, *kwargs.values()))
            with mode:
                return forward(*args, **kwargs)

        return rewritten_forward

    def read_back(self) -> str:
        if self._rewritten:
            return f"{len(self._rewritten)} convolutions {self.what_it_does}"
        if self.context.backend == "compile":
            return "traced into the compiled graph, where it can't be counted"
        return NO_EFFECT + self.why_idle


class Rewriting(TorchFunctionMode):
    def __init__(self, rewrite: Rewrite, rewritten: set[int]) -> None:
        self._rewrite, self._rewritten = rewrite, rewritten

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CONVOLUTIONS or kwargs or not may_rewrite():
            return func(*args, **(kwargs or {}))
        x, weight, bias, *sizes, groups = args + _DEFAULTS[len(args) - 2 :]
        sizes = [(each, each) if isinstance(each, int) else tuple(each) for each in sizes]
        if any(len(each) != 2 for each in sizes):  # padding="same", for one
            return func(*args)
        if (found := self._rewrite(x, weight, bias, *sizes, groups)) is None:
            return func(*args)
        if not torch.compiler.is_compiling():
            self._rewritten.add(id(weight))
        return found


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
