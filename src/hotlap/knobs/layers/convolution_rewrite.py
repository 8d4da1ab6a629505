"""What the knobs share that compute some convolutions in another way."""

from typing import Any, ClassVar

import torch
from torch import nn

from hotlap.knobs.base import NO_EFFECT, Knob, Role
from hotlap.knobs.layers.gradient_layout import keep_gradients_contiguous
from hotlap.knobs.layers.rewriting import Rewrite, Rewriting
from hotlap.pytorch.calls import Forward
from hotlap.report.text import plural

# The second is how a saved .pt2 file calls it.
_CONVOLUTIONS = (torch.conv2d, torch.ops.aten.conv2d.default)
_DEFAULTS: Any = (None, 1, 0, 1, 1)  # bias, stride, padding, dilation and groups


class ConvolutionRewrite(Knob):
    """It decides at each call and leaves the weights whole, so any size and checkpoint fit."""

    role = Role.KERNELS
    order = 55  # inside compile
    # Takes all the arguments of torch.conv2d, with each size as a pair.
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
        mode = Rewriting(dict.fromkeys(_CONVOLUTIONS, self._convolve))

        def rewritten_forward(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                keep_gradients_contiguous((*args, *kwargs.values()))
            with mode:
                return forward(*args, **kwargs)

        return rewritten_forward

    def read_back(self) -> str:
        if self._rewritten:
            return f"{plural(len(self._rewritten), 'convolution')} {self.what_it_does}"
        if self.context.backend == "compile":
            return "traced into the compiled graph, where it can't be counted"
        return NO_EFFECT + self.why_idle

    def _convolve(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return None
        x, weight, bias, *sizes, groups = args + _DEFAULTS[len(args) - 2 :]
        sizes = [(each, each) if isinstance(each, int) else tuple(each) for each in sizes]
        if any(len(each) != 2 for each in sizes):  # padding="same", for one
            return None
        found = type(self).rewrite(x, weight, bias, *sizes, groups)
        if found is not None and not torch.compiler.is_compiling():
            self._rewritten.add(id(weight))
        return found
