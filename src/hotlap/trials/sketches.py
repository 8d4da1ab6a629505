"""Short stand-ins for a large model's gradients and weights, so that checks need few copies of it.

A count sketch (Charikar, Chen and Farach-Colton, 2002) gives each value a random sign and adds it
to one of a few sums. Every value takes part, and the distance between two sketches is that between
their tensors, with a standard deviation of 0.8%.
"""

import random
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

# A smaller model's copies cost little, and are compared whole.
LARGE_MODEL_BYTES = 2**27
_SUMS = 2**13
_SMALLEST = 8 * _SUMS
_CHUNK = 2**20

# What is kept of a tensor for comparing it later: `whole` or `sketch`.
Keep = Callable[[torch.Tensor], torch.Tensor]


def is_large(model: nn.Module) -> bool:
    return (
        sum(each.numel() * each.element_size() for each in model.parameters()) > LARGE_MODEL_BYTES
    )


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU. A tensor that is small, or holds anything but finite floats, is copied whole."""
    if tensor.numel() >= _SMALLEST and tensor.is_floating_point():
        sums, starts = torch.zeros(_SUMS, dtype=torch.float64, device="cpu"), random.Random(0)
        for chunk in tensor.detach().reshape(-1).split(_CHUNK):
            start = starts.randrange(_CHUNK)  # the same signs in each chunk would let errors cancel
            signed = chunk.cpu().double() * _signs()[start : start + len(chunk)]
            sums += F.pad(signed, (0, -len(chunk) % _SUMS)).view(-1, _SUMS).sum(0)
        if sums.isfinite().all():
            return sums
    return whole(tensor)


@cache
def _signs() -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(0, 2, 2 * _CHUNK, np.int8) * 2 - 1)
