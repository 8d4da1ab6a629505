"""Cheaper convolutions on tiny feature maps, where most of a kernel only meets padding."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotlap.calls import Forward
from hotlap.knobs.base import NO_EFFECT, Candidate, Code, Knob
from hotlap.knobs.situation import Situation
from hotlap.knobs.tiny_convolutions import cheaper_conv2d, live_conv2d, live_span
from hotlap.recipe import Value

# The second is how a saved .pt2 file calls it.
_CONVOLUTIONS = (torch.conv2d, torch.ops.aten.conv2d.default)
_DEFAULTS: Any = (None, 1, 0, 1, 1)  # bias, stride, padding, dilation and groups
_PLAIN_SWAP = """\
for conv in model.modules():
    if type(conv) is torch.nn.Conv2d and conv.padding_mode == "zeros":
        settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
        conv._conv_forward = lambda x, w, b, settings=settings: live_conv2d(x, w, b, *settings)"""


class DeadTaps(Knob):
    """It decides at each call and leaves the weights whole, so any size and checkpoint fit."""

    name = "dead_taps"
    summary = "On tiny feature maps, skip taps that only see padding, and use matrix products"
    suits_scripts = True
    tunes_kernels = True
    order = 55  # inside compile
    why_no_candidates = "it is for 2-D convolutions on tiny feature maps, on the CPU"

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        suits = situation.has_conv2d and situation.may_have_tiny_maps and situation.device == "cpu"
        return [Candidate("on", 1.3)] if suits else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        lines = (
            line
            for part in (live_span, cheaper_conv2d, live_conv2d)
            for line in inspect.getsourcelines(part)[0]
        )
        process = ("from typing import Any", *map(str.rstrip, lines))
        return Code(process=process, model=tuple(_PLAIN_SWAP.splitlines()))

    def on_process(self) -> None:
        self._trimmed: set[int] = set()

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        mode = _LiveTaps(self._trimmed)

        def live_forward(*args: Any, **kwargs: Any) -> Any:
            with mode:
                return forward(*args, **kwargs)

        return live_forward

    def read_back(self) -> str:
        if self._trimmed:
            return f"{len(self._trimmed)} convolutions trimmed or run as matrix products"
        if self.context.backend == "compile":
            return "traced into the compiled graph, where it can't be counted"
        return f"{NO_EFFECT}no convolution ran on a tiny map"


def meets_tiny_maps(step: Callable[[], object]) -> bool:
    """Whether any convolution in `step` has a cheaper form."""
    trimmed: set[int] = set()
    with _LiveTaps(trimmed):
        step()
    return bool(trimmed)


class _LiveTaps(TorchFunctionMode):
    def __init__(self, trimmed: set[int]) -> None:
        self._trimmed = trimmed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CONVOLUTIONS or kwargs:
            return func(*args, **(kwargs or {}))
        x, weight, bias, *sizes, groups = args + _DEFAULTS[len(args) - 2 :]
        sizes = [(each, each) if isinstance(each, int) else tuple(each) for each in sizes]
        if any(len(each) != 2 for each in sizes):  # padding="same", for one
            return func(*args)
        if (found := cheaper_conv2d(x, weight, bias, sizes[0], sizes[1], sizes[2], groups)) is None:
            return func(*args)
        if not torch.compiler.is_compiling():
            self._trimmed.add(id(weight))
        return found
