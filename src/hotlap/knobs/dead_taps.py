"""Skipping the parts of a convolution's kernel that only ever meet padding."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotlap.calls import Forward
from hotlap.knobs.base import NO_EFFECT, Candidate, Code, Knob
from hotlap.knobs.situation import Situation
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
    summary = "On tiny feature maps, skip the kernel taps that only see padding"
    suits_scripts = True
    tunes_kernels = True
    order = 55  # inside compile
    why_no_candidates = "it is for 2-D convolutions on the CPU"

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        return [Candidate("on", 1.3)] if situation.has_conv2d and situation.device == "cpu" else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        lines = (
            line for part in (live_spans, live_conv2d) for line in inspect.getsourcelines(part)[0]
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
            return f"{len(self._trimmed)} convolutions trimmed"
        if self.context.backend == "compile":
            return "traced into the compiled graph, where it can't be counted"
        return f"{NO_EFFECT}no convolution ran with a tap that only sees padding"


class _LiveTaps(TorchFunctionMode):
    def __init__(self, trimmed: set[int]) -> None:
        self._trimmed = trimmed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CONVOLUTIONS or kwargs:
            return func(*args, **(kwargs or {}))
        x, weight, bias, *sizes, groups = args + _DEFAULTS[len(args) - 2 :]
        sizes = [(each, each) if isinstance(each, int) else tuple(each) for each in sizes]
        if any(len(each) != 2 for each in sizes) or not live_spans(x, weight, *sizes):
            return func(*args)  # padding="same", for one
        if not torch.compiler.is_compiling():
            self._trimmed.add(id(weight))
        return live_conv2d(x, weight, bias, sizes[0], sizes[1], sizes[2], groups)


def live_spans(x: Any, weight: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """For height and width: the live taps, and the padding they need. None if all are live."""
    if x.ndim != 4 or not all(type(each) is tuple for each in (stride, padding, dilation)):
        return None
    spans = []
    for size, taps, step, pad, gap in zip(
        x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True
    ):
        reach = (size + 2 * pad - gap * (taps - 1) - 1) // step * step  # of the last window
        first, last = max(0, -((reach - pad) // gap)), min(taps - 1, (size - 1 + pad) // gap)
        if reach < 0 or first > last:
            return None
        spans.append((first, last + 1, pad - first * gap, reach + last * gap - pad - size + 1))
    is_whole = all(
        end - first == taps
        for (first, end, _, _), taps in zip(spans, weight.shape[2:], strict=True)
    )
    return None if is_whole else spans


def live_conv2d(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    spans = live_spans(x, weight, stride, padding, dilation)
    if spans is None:
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
    (top, bottom, above, below), (left, right, before, after) = spans
    weight = weight[:, :, top:bottom, left:right]
    if above or below or before or after:
        x = torch.nn.functional.pad(x, (before, after, above, below))
    if groups == 1 and x.shape[2:] == weight.shape[2:]:  # one window: a matrix product
        flat = weight.flatten(1).contiguous()
        return torch.nn.functional.linear(x.flatten(1), flat, bias)[:, :, None, None]
    return torch.conv2d(x, weight, bias, stride, 0, dilation, groups)
