"""Linear layers on the CPU for a few rows, as with beams or a small batch.

Such a product need take no longer than reading the weight. But for more than one row, the BLAS may
first copy the weight into a layout of its own, which takes as long again. Two other ways of writing
the product avoid that on some processors. The job's first products go to each way in turn.
"""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

_MOST_ROWS, _LEAST_WEIGHTS, _BLOCK = 64, 2**17, 16
_TURNS = 5
# Another way must need less than this part of the usual time, or noise would often choose it.
_MARGIN = 0.9


def suits(x: torch.Tensor, weight: torch.Tensor) -> bool:
    is_large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS and weight.is_contiguous()
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_cpu
    return is_large and is_plain and weight.dtype == torch.float32 and x.numel() > x.shape[-1]


def in_blocks(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """As a batch of products that are each too small to be worth a copy."""
    outputs, inputs = weight.shape
    rows, whole = x.reshape(-1, inputs), outputs - outputs % _BLOCK
    blocks = weight[:whole].view(-1, _BLOCK, inputs).mT
    y = torch.bmm(rows.expand(len(blocks), -1, -1), blocks).transpose(0, 1)
    y = y.reshape(*x.shape[:-1], whole)
    if whole < outputs:
        y = torch.cat([y, F.linear(x, weight[whole:])], -1)
    return y if bias is None else y.add_(bias)


def weight_first(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    y = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


_WAYS: tuple[Callable[..., torch.Tensor], ...] = (F.linear, in_blocks, weight_first)


class Products:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.chosen: dict[object, Callable[..., torch.Tensor]] = {}
        self._clock = clock
        self._seconds: dict[object, list[float]] = {}

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        kind = x.shape, weight.shape
        if way := self.chosen.get(kind):
            return way(x, weight, bias)
        is_few = 1 < math.prod(x.shape[:-1]) <= _MOST_ROWS and len(weight) >= _BLOCK
        # A choice by the clock rounds differently from run to run.
        if not is_few or torch.are_deterministic_algorithms_enabled():
            return F.linear(x, weight, bias)
        seconds = self._seconds.setdefault(kind, [])
        start = self._clock()
        y = _WAYS[len(seconds) % len(_WAYS)](x, weight, bias)
        seconds.append(self._clock() - start)
        if len(seconds) == _TURNS * len(_WAYS):
            times = [statistics.median(seconds[at :: len(_WAYS)]) for at in range(len(_WAYS))]
            times[0] *= _MARGIN
            self.chosen[kind] = _WAYS[times.index(min(times))]
        return y
