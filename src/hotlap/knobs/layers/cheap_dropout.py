"""Dropout from 16 random bits a value, and attention that uses it.

PyTorch draws 64 bits for each value, one value at a time. These functions take the arguments of
PyTorch's, and return None to leave a call to them.
"""

import math
from typing import Any

import numpy as np
import torch

from hotlap.knobs.layers.eager_calls import is_eager, is_plain

LEVELS = 2**16
# Below this size, seeding costs more than the draws save.
FEWEST_VALUES = 8192
# Values drawn at once, few enough to stay in the cache.
CHUNK = 2**16


def draw_mask(like: Any, p: float) -> Any:
    """Zeros with probability p, rounded to 1/65,536, and else what makes the mean 1."""
    dropped = round(p * LEVELS)
    mask = torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
    values = mask.as_strided((mask.numel(),), (1,)).numpy()
    scale = values.dtype.type(LEVELS / (LEVELS - dropped))
    # Seeded from PyTorch's generator, so that its seed and its saved state decide the masks.
    bits = np.random.SFC64(torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist())
    for start in range(0, len(values), CHUNK):
        part = values[start : start + CHUNK]
        draws = bits.random_raw(-(-len(part) // 4)).view(np.uint16)[: len(part)]
        np.multiply(draws >= dropped, scale, out=part)
    return mask.to(like.dtype)


def may_draw(p: Any, *tensors: Any) -> bool:
    return (
        isinstance(p, float)
        and 0.01 <= p <= 0.99  # so that rounding changes p and 1 - p by less than 0.1%
        and is_eager()
        and all(is_plain(each) and each.is_floating_point() for each in tensors)
        # A reentrant checkpoint runs inside an autograd.Function, which turns this off, and again
        # in backward. Only one of the two might come here, and their masks must be the same.
        and torch._C._is_fwd_grad_enabled()
        and torch._C._current_graph_task_id() < 0
    )


def cheap_dropout(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and may_draw(p, input) and input.numel() >= FEWEST_VALUES):
        return None
    mask = draw_mask(input, p)
    return input.mul_(mask) if inplace else input * mask


def cheap_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = query, key, value
    if not may_draw(dropout_p, *tensors) or min(each.ndim for each in tensors) < 2 + enable_gqa:
        return None
    is_small = math.prod(query.shape[:-1]) * key.shape[-2] < FEWEST_VALUES
    if is_small or not all(each.numel() for each in tensors):
        return None
    dtypes = {each.dtype for each in tensors}
    if torch.is_autocast_enabled("cpu") and torch.float64 not in dtypes:
        dtypes = {torch.get_autocast_dtype("cpu")}
    # What PyTorch refuses is left to it, for its message.
    if len(dtypes) > 1 or (enable_gqa and any(query.size(-3) % t.size(-3) for t in (key, value))):
        return None
    if attn_mask is not None and (
        is_causal
        or not is_plain(attn_mask)
        or attn_mask.dtype not in (torch.bool, torch.float32, *dtypes)
    ):
        return None
    (dtype,) = dtypes
    if attn_mask is not None and attn_mask.is_floating_point() and torch.is_autocast_enabled("cpu"):
        attn_mask = attn_mask.to(dtype)
    # PyTorch too computes half precisions in fp32 here.
    query, key, value = (t.to(dtype).to(torch.promote_types(dtype, torch.float32)) for t in tensors)
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    if is_causal:
        attn_mask = query.new_ones(query.size(-2), key.size(-2), dtype=torch.bool).tril_()
    query = query * (query.size(-1) ** -0.5 if scale is None else scale)
    with torch.autocast("cpu", enabled=False):
        return attend(query, key, value, attn_mask, dropout_p).to(dtype)


def attend(query: Any, key: Any, value: Any, mask: Any, p: float) -> Any:
    scores, empty_rows = query @ key.mT, None
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf)
        # Rows that see nothing give zeros. The mask shows them sooner than the scores would.
        if (is_empty := mask.detach().amax(-1, keepdim=True) == -math.inf).any():
            mask, empty_rows = mask.masked_fill(is_empty, 0.0), is_empty
        scores += mask
    output = DroppedSoftmax.apply(scores, p)[0] @ value
    return output if empty_rows is None else output.masked_fill(empty_rows, 0.0)


class DroppedSoftmax(torch.autograd.Function):
    """It needn't keep the mask. The plain softmax is an output too, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, scores: Any, p: float) -> Any:
        weights = scores.softmax(-1)
        kept = draw_mask(weights, p).mul_(weights)
        ctx.save_for_backward(kept, weights)
        ctx.set_materialize_grads(False)
        return kept, weights

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _, weights = outputs = ctx.saved_tensors
        terms = [of * each for of, each in zip(gradients, outputs, strict=True) if of is not None]
        if not terms:
            return None, None
        total = sum(terms[1:], terms[0])
        return total.addcmul_(weights, total.sum(-1, keepdim=True), value=-1), None
