"""Making random draws independent of layout and device, in a process that only checks results.

PyTorch fills a random tensor in memory order, so channels_last would give another dropout mask
from the same seed, as would another device. The timed processes never have these replacements.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F


def draw_in_logical_order() -> None:
    F.dropout = _dropout
    torch.randn_like = _on_contiguous(torch.randn_like)
    torch.rand_like = _on_contiguous(torch.rand_like)


# TorchScript compiles this along with the model, hence the plain signature.
def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if not training:
        return input
    kept = torch.rand(input.shape, dtype=torch.float32, device=torch.device("cpu")) >= p
    output = input * kept.to(input.device) / max(1 - p, 1e-4)
    return input.copy_(output) if inplace else output


def _on_contiguous(draw: Callable[..., torch.Tensor]) -> Any:
    def contiguous_draw(input: torch.Tensor, **options: Any) -> torch.Tensor:
        return draw(input.contiguous(), **options)

    # TorchScript can't compile this wrapper, so it gets the original operator.
    torch.jit._builtins._register_builtin(contiguous_draw, f"aten::{draw.__name__}")
    return contiguous_draw
