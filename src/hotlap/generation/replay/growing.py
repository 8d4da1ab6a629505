"""Adding a token to a cache's keys or values without copying those that are there."""

from collections.abc import Sequence
from typing import Any

import torch

from hotlap.generation.caches import halves_of

# Smaller tensors are copied sooner than they are written into.
_LEAST_VALUES = 2**15
_SPARE_TOKENS = 64
# On a tensor: the longer one whose beginning it is.
_ROOM = "room_to_grow"


def extended(pair: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """As `torch.cat`. The first tensor keeps its values, and gives up its room to the result."""
    old, new = pair
    if old.numel() < _LEAST_VALUES or old.dtype != new.dtype:
        return torch.cat([old, new], dim)
    room, length, added = vars(old).pop(_ROOM, None), old.shape[dim], new.shape[dim]
    if room is None or room.shape[dim] < length + added:
        shape = list(old.shape)
        shape[dim] += added + _SPARE_TOKENS
        room = old.new_empty(shape)
        room.narrow(dim, 0, length).copy_(old)
    room.narrow(dim, length, added).copy_(new)
    result: torch.Tensor = room.narrow(dim, 0, length + added)
    setattr(result, _ROOM, room)
    return result


def settle(cache: Any) -> None:
    """Leave ordinary tensors in a cache that the job may keep."""
    for layer in halves_of(cache)[0].layers:
        for name, value in vars(layer).items():
            if isinstance(value, torch.Tensor) and value.is_inference():
                setattr(layer, name, value.clone(memory_format=torch.contiguous_format))
