"""Cheaper convolutions on tiny feature maps, where most of a kernel only meets padding."""

import math

from hotlap.knobs.base import Code
from hotlap.knobs.layers.convolution_rewrite import ConvolutionRewrite
from hotlap.knobs.layers.rewriting import source_lines
from hotlap.knobs.layers.tiny_convolutions import cheaper_conv2d, live_conv2d, live_span
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.recording import Operator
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
    why_no_opportunity = "it is for 2-D convolutions on tiny feature maps, on the CPU"
    rewrite = cheaper_conv2d
    what_it_does = "trimmed or run as matrix products"
    why_idle = "no convolution ran on a tiny map"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        share = situation.recording.share(_is_on_tiny_map)
        found = Bottleneck(
            "tiny-maps",
            "Some convolutions run on maps so small that most of their work is on padding.",
            f"convolutions on tiny maps take {share:.0%} of the step",
            share,
        )
        suits = share and situation.device == "cpu"
        return [relieving({cls.name: "on"}, found, 0.5)] if suits else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        process = source_lines(live_span, cheaper_conv2d, live_conv2d)
        return Code(process=process, model=tuple(_PLAIN_SWAP.splitlines()))


def _is_on_tiny_map(operator: Operator) -> bool:
    if not (shapes := operator.maps_and_weight):
        return False
    size, result, kernel = (shape[2:] for shape in shapes)
    is_covered = any(side < taps for side, taps in zip(size, kernel, strict=True))
    return is_covered or size == kernel != result or (kernel == (1, 1) and math.prod(result) <= 16)
