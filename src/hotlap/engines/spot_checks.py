"""When to compare a converted model with PyTorch as the job runs."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from hotlap.engines.shapes import Tensors

# Of the converted model's time. The rest of 1% is for comparisons that take longer than the last.
_SHARE = 0.008
_SIZE_FACTOR, _MAGNITUDE_FACTOR = 1.25, 3.0
_MOST_VALUES = 4096


class Range:
    """The least and the most that was seen of each of several figures."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._low: list[float] = []
        self._high: list[float] = []

    def is_near(self, figures: Sequence[float]) -> bool:
        if len(figures) != len(self._low):
            return False
        for figure, low, high in zip(figures, self._low, self._high, strict=True):
            if not low <= figure <= high:
                return False
        return True

    def add(self, figures: Sequence[float]) -> None:
        low, high = [x / self._factor for x in figures], [x * self._factor for x in figures]
        if len(figures) == len(self._low):
            low, high = list(map(min, low, self._low)), list(map(max, high, self._high))
        self._low, self._high = low, high


class SpotChecks:
    """A call far from all that were compared is compared at once, which can happen only a few
    times. Others wait until their cost is earned: new shapes first, the rest ever more rarely."""

    def __init__(self, is_scheduled: bool) -> None:
        self._is_scheduled = is_scheduled
        self._sizes, self._magnitudes = Range(_SIZE_FACTOR), Range(_MAGNITUDE_FACTOR)
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._calls = self._next_call = 0
        self._credit = self._cost = 0.0

    def is_due(self, inputs: Tensors, outputs: Tensors, seconds: float) -> bool:
        """Told of each call, and of the time that it took."""
        self._calls += 1
        self._credit += _SHARE * seconds
        shapes = tuple([tensor.shape for tensor in inputs])
        is_new = shapes not in self._shapes
        if is_new and not self._sizes.is_near(_sizes(inputs)):
            return True
        if not self._magnitudes.is_near(magnitudes([*inputs, *outputs])):
            return True
        is_wanted = self._is_scheduled and (is_new or self._calls >= self._next_call)
        return is_wanted and self._credit >= self._cost

    def passed(self, inputs: Tensors, outputs: Tensors, seconds: float) -> None:
        """Told of each comparison that found no mismatch, and of the time that it took."""
        self._shapes.add(tuple(tensor.shape for tensor in inputs))
        self._sizes.add(_sizes(inputs))
        self._magnitudes.add(magnitudes([*inputs, *outputs]))
        self._credit, self._cost = self._credit - seconds, seconds
        self._next_call = self._calls + self._calls // 2


def are_alike(call: Tensors, others: Sequence[Tensors]) -> bool:
    """Whether the values of a call's tensors are about as large as those of other calls."""
    seen = Range(_MAGNITUDE_FACTOR)
    for other in others:
        seen.add(magnitudes(other))
    return seen.is_near(magnitudes(call))


def magnitudes(tensors: Tensors) -> list[float]:
    """The largest of each tensor's integers, or of a sample of its floats. NaN is infinite."""
    found = []
    for tensor in tensors:
        try:
            values = tensor.numpy()  # torch would wake its threads, to spin on the engine's cores
        except (RuntimeError, TypeError):
            values = _thinned(tensor.detach().to_dense().reshape(-1)).cpu().double().numpy()
        if values.size > _MOST_VALUES and values.dtype.kind == "f":
            values = values.flat[:: values.size // _MOST_VALUES | 1]
        largest = float(np.abs(values).max()) if values.size else 0.0
        found.append(largest if largest == largest else math.inf)
    return found


def _thinned(values: torch.Tensor) -> torch.Tensor:
    return values[:: len(values) // _MOST_VALUES | 1]


def _sizes(tensors: Tensors) -> list[int]:
    return [size for tensor in tensors for size in tensor.shape]
