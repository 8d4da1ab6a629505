"""Making random draws independent of layout and device, in a process that only checks results.

PyTorch fills a random tensor in memory order, so channels_last would give another dropout mask
from the same seed, as would another device or a batch with less padding. The timed processes
never have these replacements.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F


def draw_in_logical_order() -> None:
    F.dropout = _dropout
    F.scaled_dot_product_attention = _attention  # type: ignore[assignment]
    torch.randn_like = _on_contiguous(torch.randn_like)
    torch.rand_like = _on_contiguous(torch.rand_like)


# TorchScript compiles this along with the model, hence the plain signature.
def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if not training:
        return input
    # A hash of each element's indices, which stay the same when the tensor is cut shorter.
    prime, cpu = 2147483647, torch.device("cpu")
    steps = torch.randint(1, prime, [input.dim() + 1], device=cpu)
    hashed = steps[-1]
    for dim, size in enumerate(input.shape):
        hashed = (hashed.unsqueeze(-1) + torch.arange(size, device=cpu) * steps[dim]) % prime
        hashed = hashed * hashed % prime
    output = input * (hashed >= int(p * prime)).to(input.device) / max(1 - p, 1e-4)
    return input.copy_(output) if inplace else output


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Each kernel draws for the weights in its own way, so the values are dropped instead."""
    value = _dropout(value, dropout_p, dropout_p > 0)
    return torch._C._nn.scaled_dot_product_attention(
        query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _on_contiguous(draw: Callable[..., torch.Tensor]) -> Any:
    def contiguous_draw(input: torch.Tensor, **options: Any) -> torch.Tensor:
        return draw(input.contiguous(), **options)

    # TorchScript can't compile this wrapper, so it gets the original operator.
    torch.jit._builtins._register_builtin(contiguous_draw, f"aten::{draw.__name__}")
    return contiguous_draw
