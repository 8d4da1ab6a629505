"""Keeping optimizer state laid out like its parameters.

Fused kernels walk memory in order and ignore strides, so state that is laid out differently from
its parameter corrupts training without any error.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from hotlap.pytorch.tensors import laid_out_like


def keep_state_aligned(optimizer: Optimizer) -> None:
    """Align now and after every load, and save state that any plain optimizer can resume from."""
    align(optimizer)
    optimizer.register_load_state_dict_post_hook(align)
    optimizer.register_state_dict_post_hook(_contiguous_state)


def align(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                state[key] = laid_out_like(parameter, value)


def _contiguous_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        dense = isinstance(value, torch.Tensor) and not value.is_sparse
        return value.contiguous() if dense else value

    saved["state"] = {
        index: {key: plain(value) for key, value in state.items()}
        for index, state in saved["state"].items()
    }
