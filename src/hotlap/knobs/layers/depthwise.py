"""A faster weight gradient for depthwise convolutions with wide kernels.

On the CPU PyTorch has a fast kernel for it only up to 3×3, and beyond that it takes ten to forty
times as long as the forward pass. But it is itself a depthwise convolution, of each sample's input
with that sample's output gradient, so the forward kernel can compute it.
"""

from typing import Any

import torch

from hotlap.knobs.base import Code
from hotlap.knobs.layers.convolution_rewrite import ConvolutionRewrite
from hotlap.knobs.layers.rewriting import source_lines
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.recording import Operator
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value

_PLAIN_SWAP = """\
for conv in model.modules():
    if is_wide_depthwise(conv) and conv.padding_mode == "zeros" and type(conv.padding) is tuple:
        rest = (conv.stride, conv.padding, conv.dilation)
        conv._conv_forward = lambda x, w, b, rest=rest: DepthwiseConv2d.apply(x, w, b, *rest)"""


def is_wide_depthwise(conv: torch.nn.Module) -> bool:
    return (
        isinstance(conv, torch.nn.Conv2d)
        and 1 < conv.groups == conv.in_channels == conv.out_channels
        and max(conv.kernel_size) > 3
    )


class DepthwiseConv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, dilation
        return torch.conv2d(x, weight, bias, stride, padding, dilation, len(weight))

    @staticmethod
    def backward(ctx: Any, of_y: Any) -> Any:
        x, weight = (each.to(of_y.dtype) for each in ctx.saved_tensors)  # as autocast did
        (stride, padding, dilation), wanted = ctx.geometry, ctx.needs_input_grad
        of_x, _, _ = torch.ops.aten.convolution_backward(
            *(of_y, x, weight, None, stride, padding, dilation, False, (0, 0), len(weight)),
            (wanted[0], False, False),
        )
        maps, kernels = x.flatten(0, 1)[None], of_y.flatten(0, 1)[:, None]
        taps = torch.conv2d(maps, kernels, None, dilation, padding, stride, len(kernels))
        by_sample = taps[0, :, : weight.shape[2], : weight.shape[3]].unflatten(0, x.shape[:2])
        of_bias = of_y.sum((0, 2, 3)) if wanted[2] else None
        return of_x, by_sample.sum(0)[:, None], of_bias, None, None, None


def _with_faster_gradient(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    learns = torch.is_grad_enabled() and weight.requires_grad
    is_depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
    if not (learns and is_depthwise and max(weight.shape[2:]) > 3 and x.ndim == 4 and len(x)):
        return None
    return DepthwiseConv2d.apply(x, weight, bias, stride, padding, dilation)


class Depthwise(ConvolutionRewrite):
    name = "depthwise"
    summary = "A faster weight gradient for depthwise convolutions wider than 3×3"
    modes = ("train",)
    order = 56  # its plain lines must come after those of dead_taps, which swap every convolution
    why_no_opportunity = "it is for depthwise convolutions wider than 3×3, on the CPU"
    rewrite = _with_faster_gradient
    what_it_does = "trained with a weight gradient from the forward kernel"
    why_idle = "no depthwise convolution wider than 3×3 was trained"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        share = situation.recording.share(_is_slow_gradient)
        found = Bottleneck(
            "depthwise-gradient",
            "PyTorch has no fast kernel for the gradient of wide depthwise convolutions.",
            f"their backward pass takes {share:.0%} of the step",
            share,
        )
        suits = share and situation.device == "cpu"
        return [relieving({cls.name: "on"}, found, 0.7)] if suits else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        process = source_lines(is_wide_depthwise, DepthwiseConv2d)
        return Code(process=process, model=tuple(_PLAIN_SWAP.splitlines()))


def _is_slow_gradient(operator: Operator) -> bool:
    if not (operator.name.endswith("backward") and (shapes := operator.maps_and_weight)):
        return False
    maps, _, weight = shapes
    return maps[1] > 1 and weight[:2] == (maps[1], 1) and max(weight[2:]) > 3
