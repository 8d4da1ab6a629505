"""Attention and the loss on ordinary tensors, once it is known which tokens they are for."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# With dropout the CPU has no fused kernel, and computes the hidden half of a causal mask too.
_CAUSAL_BLOCK = 128
LOGITS_IN_A_CHUNK = 2**24


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float,
    dropout: float,
    is_causal: bool = False,
    factor: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each is [samples, heads, tokens, features]. `factor` multiplies the weights."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
    fused = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    if factor is not None:
        # The weights themselves are what attention makes of an identity matrix.
        identity = torch.eye(key.shape[2], dtype=value.dtype, device=value.device)
        weights = fused(query, key, identity.expand(*key.shape[:3], -1), mask, is_causal=is_causal)
        return (weights * factor).to(weights.dtype) @ value
    length = query.shape[2]
    if is_causal and dropout and query.is_cpu and key.shape[2] == length > _CAUSAL_BLOCK:
        hidden = _causal_bias(length, query.dtype)
        blocks, end = [], 0
        for block in query.split(max(_CAUSAL_BLOCK, length // 8), 2):
            start, end = end, end + block.shape[2]
            blocks.append(fused(block, key[:, :, :end], value[:, :, :end], hidden[start:end, :end]))
        return torch.cat(blocks, 2)
    run = partial(fused, attn_mask=mask, is_causal=is_causal)
    result = run(query, key, value)
    if dropout or not result.requires_grad or (mask is not None and mask.requires_grad):
        return result
    twice: torch.Tensor = _TwiceDifferentiable.apply(result, run, query, key, value)  # type: ignore[no-untyped-call]
    return twice


@lru_cache(2)
def _causal_bias(length: int, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.full((length, length), -torch.inf, dtype=dtype, device="cpu").triu(1)


class _TwiceDifferentiable(torch.autograd.Function):
    """The fused kernels have no second derivative, which attention that is written out has."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, run: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.run = run
        ctx.save_for_backward(*inputs)
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if not torch.is_grad_enabled():
            return gradient, None, None, None, None
        with sdpa_kernel(SDPBackend.MATH):
            return None, None, *_differentiated(ctx.run, ctx.saved_tensors, gradient)


def chunked_loss(
    loss: Callable[[torch.Tensor, slice], torch.Tensor],
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """The sum of `loss(logits, rows)` over chunks of rows, with one chunk's logits at a time."""
    result: torch.Tensor = _ChunkedLoss.apply(loss, torch.is_grad_enabled(), hidden, weight, bias)  # type: ignore[no-untyped-call]
    return result


class _ChunkedLoss(torch.autograd.Function):
    """The gradients are made along with the loss, so that no logit is computed twice."""

    @staticmethod
    def forward(ctx: Any, loss: Any, has_grad: bool, *inputs: Any) -> torch.Tensor:
        hidden, weight, bias = inputs
        wanted = [has_grad and each for each in ctx.needs_input_grad[2:]]
        totals = [torch.zeros_like(t) if on else None for t, on in zip(inputs, wanted, strict=True)]
        size, losses = max(1, LOGITS_IN_A_CHUNK // len(weight)), []
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = F.linear(hidden[rows], weight, bias).requires_grad_(any(wanted))
            with torch.enable_grad():
                part = loss(logits, rows)
            losses.append(part.detach())
            if not any(wanted):
                continue
            (gradient,) = torch.autograd.grad(part, logits)
            if totals[0] is not None:
                totals[0][rows] = gradient @ weight
            if totals[1] is not None and gradient.dtype == hidden.dtype == weight.dtype:
                totals[1].addmm_(gradient.T, hidden[rows])
            elif totals[1] is not None:
                totals[1] += gradient.T @ hidden[rows]
            if totals[2] is not None:
                totals[2] += gradient.sum(0)
        ctx.loss = loss
        ctx.save_for_backward(*inputs, *totals)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, *(None if each is None else each * gradient for each in saved[3:])

        def whole(*inputs: Any) -> Any:
            return ctx.loss(F.linear(*inputs), slice(None))

        return None, None, *_differentiated(whole, saved[:3], gradient)


def _differentiated(function: Any, inputs: Any, gradient: torch.Tensor) -> list[Any]:
    """The inputs' gradients, with a graph of their own."""
    inputs = [None if each is None else each.view_as(each) for each in inputs]
    is_wanted = [each is not None and each.requires_grad for each in inputs]
    wanted = [each for each, on in zip(inputs, is_wanted, strict=True) if on]
    found = iter(torch.autograd.grad(function(*inputs), wanted, gradient, create_graph=True))
    return [next(found) if on else None for on in is_wanted]
