"""FLOPs of matrix products, convolutions and attention: twice their multiply-adds.

torch.utils.flop_counter counts nothing for the CPU's attention, LSTM and fused encoder kernels,
and overcounts the backward pass of grouped convolutions, so the formulas are here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

# Gives the multiply-adds, from the operator's positional arguments and its result.
Formula: TypeAlias = Callable[[Sequence[Any], Any], int]


def _product(first: int) -> Formula:
    def macs(args: Sequence[Any], _: Any) -> int:
        left, right = args[first], args[first + 1]
        return int(left.numel() * (right.shape[-1] if right.ndim > 1 else 1))

    return macs


def _convolution(args: Sequence[Any], output: torch.Tensor) -> int:
    inputs, weight, transposed = args[0], args[1], args[6]
    return (inputs if transposed else output).numel() * math.prod(weight.shape[1:])


def _convolution_backward(args: Sequence[Any], _: Any) -> int:
    gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
    forward = (inputs if transposed else gradient).numel() * math.prod(weight.shape[1:])
    return forward * sum(wanted[:2])


def _attention(query: int, passes: int) -> Formula:
    def macs(args: Sequence[Any], _: Any) -> int:
        q, k, v = args[query : query + 3]
        return int(passes * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1]))

    return macs


def _fused_attention(*weights: int) -> Formula:
    def macs(args: Sequence[Any], _: Any) -> int:
        source = args[0]
        if source.is_nested:
            lengths = source._nested_tensor_size()[:, 0].tolist()
        else:
            lengths = [source.shape[-2]] * math.prod(source.shape[:-2])
        per_token = sum(args[index].numel() for index in weights)
        return int(sum(n * per_token + 2 * n * n * source.size(-1) for n in lengths))

    return macs


def _recurrent(
    weights_of: Callable[[Sequence[Any]], Sequence[torch.Tensor]], passes: int
) -> Formula:
    def macs(args: Sequence[Any], _: Any) -> int:
        per_step = sum(weight.numel() for weight in weights_of(args) if weight.ndim == 2)
        return passes * math.prod(args[0].shape[:-1]) * per_step

    return macs


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), _product(1)),
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_native_multi_head_attention": _fused_attention(5, 7),
    "_transformer_encoder_layer_fwd": _fused_attention(3, 5, 14, 16),
    "mkldnn_rnn_layer": _recurrent(lambda args: args[1:3], 1),
    "mkldnn_rnn_layer_backward": _recurrent(lambda args: args[1:3], 2),
    "_cudnn_rnn": _recurrent(lambda args: args[1], 1),
    "_cudnn_rnn_backward": _recurrent(lambda args: args[1], 2),
}
for _kind in (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
):
    FORMULAS[f"_scaled_dot_product_{_kind}"] = _attention(0, 1)
    FORMULAS[f"_scaled_dot_product_{_kind}_backward"] = _attention(1, 2)
