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

# A smaller model's copies cost little, and are compared whole.
LARGE_MODEL_BYTES = 2**27
_SUMS = 2**13
# So many values at a time stay in the CPU's cache.
_CHUNK = 2**16
_STARTS = 2**20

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
    if tensor.numel() >= _CHUNK and tensor.is_floating_point():
        sums, starts = torch.zeros(_CHUNK, dtype=torch.float64, device="cpu"), random.Random(0)
        for chunk in tensor.detach().cpu().reshape(-1).split(_CHUNK):
            start = starts.randrange(_STARTS)  # the same signs in each would let errors cancel
            sums[: len(chunk)].addcmul_(chunk.double(), _signs()[start : start + len(chunk)])
        if (sums := sums.view(-1, _SUMS).sum(0)).isfinite().all():
            return sums
    return whole(tensor)


@cache
def _signs() -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], _STARTS + _CHUNK))
