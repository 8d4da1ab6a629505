"""Cheaper convolutions on tiny feature maps, where most of a kernel only meets padding."""

from collections.abc import Callable

from hotlap.knobs.base import Candidate, Code
from hotlap.knobs.layers.convolution_rewrite import ConvolutionRewrite, Rewriting, source_lines
from hotlap.knobs.layers.tiny_convolutions import cheaper_conv2d, live_conv2d, live_span
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value

_PLAIN_SWAP = """\
for conv in model.modules():
    if type(conv) is torch.nn.Conv2d and conv.padding_mode == "zeros":
        settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
        conv._conv_forward = lambda x, w, b, settings=settings: live_conv2d(x, w, b, *settings)"""


class DeadTaps(ConvolutionRewrite):
    name = "dead_taps"
    summary = "On tiny feature maps, skip taps that only see padding, and use matrix products"
    why_no_candidates = "it is for 2-D convolutions on tiny feature maps, on the CPU"
    rewrite = cheaper_conv2d
    what_it_does = "trimmed or run as matrix products"
    why_idle = "no convolution ran on a tiny map"

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        suits = situation.has_conv2d and situation.may_have_tiny_maps and situation.device == "cpu"
        return [Candidate("on", 1.3)] if suits else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        process = source_lines(live_span, cheaper_conv2d, live_conv2d)
        return Code(process=process, model=tuple(_PLAIN_SWAP.splitlines()))


def meets_tiny_maps(step: Callable[[], object]) -> bool:
    """Whether any convolution in `step` has a cheaper form."""
    trimmed: set[int] = set()
    with Rewriting(cheaper_conv2d, trimmed):
        step()
    return bool(trimmed)
