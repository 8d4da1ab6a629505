"""The time of each operator in the counting pass, which is where knobs look for opportunities."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from hotlap.knobs.layers.fastest_products import has_onednn, is_large, onednn_linear
from hotlap.knobs.recording import Operator, OperatorTimes
from hotlap.machine import devices
from hotlap.machine.devices import HALF_DTYPES
from hotlap.machine.peaks import call_seconds, fastest
from hotlap.pytorch.tensors import map_tensors, tensors_in

# These can be run again in another precision, as they are.
_PLAIN_PRODUCTS = ("mm", "addmm", "bmm", "convolution")
_SECONDS_TO_MEASURE = 0.02
# A layer has three: forward, and one for each gradient.
_PRODUCTS_TO_COMPARE = 3
# Larger products are cut to this many multiplications, a few milliseconds.
_MOST_COMPARED_WORK = 2**28


class OperatorClock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._log: list[tuple[Operator, float]] = []
        self._products: Counter[Operator] = Counter()
        self._labelled: dict[Operator, int] = {}
        self._heaviest: tuple[Operator, Callable[..., Any], Any] | None = None
        # Of each large matrix product: whether each of its two matrices is transposed.
        self._transposed: dict[Operator, list[bool]] = {}

    def timed(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        devices.synchronize(self._device)
        return result, time.perf_counter() - start

    def note(
        self, name: str, function: Any, args: Any, result: Any, seconds: float, is_product: bool
    ) -> None:
        dense = [[t for t in tensors_in(each) if not t.is_nested] for each in (args, result)]
        inputs, outputs = (tuple(tuple(t.shape) for t in each) for each in dense)
        is_float32 = any(t.dtype == torch.float32 for t in dense[0][:1] or dense[1][:1])
        operator = Operator(name, inputs, outputs[0] if outputs else (), is_product, is_float32)
        self._log.append((operator, seconds))
        if name.startswith("nll_loss") and name.endswith("forward"):
            _, target, _, _, ignored = args
            self._labelled[operator] = int((target != ignored).sum())
        is_strided = all(t.layout == torch.strided for t in dense[0])
        if name in _PLAIN_PRODUCTS and is_float32 and is_strided:
            self._products[operator] += round(seconds * 1e9)
            if not self._heaviest or self._products[operator] > self._products[self._heaviest[0]]:
                self._heaviest = operator, function, args
            if (sizes := operator.matrix_sizes) and is_large(*sizes):
                self._transposed[operator] = [t.stride(1) != 1 for t in dense[0][-2:]]

    def times(self, counted: Mapping[int, float]) -> OperatorTimes:
        """Of the calls with these positions in the step, each of which stands for so many."""
        calls = [(self._log[at][0], self._log[at][1] * weight) for at, weight in counted.items()]
        seconds = dict.fromkeys((operator for operator, _ in calls), 0.0)
        for operator, each in calls:
            seconds[operator] += each
        with torch.no_grad():
            overhead = call_seconds(self._device, _SECONDS_TO_MEASURE)
            halves, onednn = self._half_speedups(), self._onednn_speedups(seconds)
            count = round(sum(counted.values()))
            return OperatorTimes(seconds, count, overhead, halves, onednn, self._labelled)

    def _onednn_speedups(self, seconds: dict[Operator, float]) -> dict[Operator, float]:
        products = [operator for operator in seconds if operator in self._transposed]
        if not (products and self._device.type == "cpu" and has_onednn()):
            return {}
        heaviest = sorted(products, key=seconds.__getitem__)[-_PRODUCTS_TO_COMPARE:]
        return {operator: self._onednn_speedup(operator) for operator in heaviest}

    def _onednn_speedup(self, operator: Operator) -> float:
        sizes = list(operator.matrix_sizes or ())
        while math.prod(sizes) > _MOST_COMPARED_WORK:
            sizes[sizes.index(max(sizes))] //= 2
        ones = partial(torch.ones, dtype=torch.float32, device=self._device)
        left, right = (
            ones(shape[::-1]).t() if is_transposed else ones(shape)
            for shape, is_transposed in zip(
                (sizes[:2], sizes[1:]), self._transposed[operator], strict=True
            )
        )
        libraries = partial(torch.mm, left, right), partial(onednn_linear, left, right.t())
        # In turns, so that a busy moment doesn't favour one of them.
        rounds = [[fastest(work, self._device, 0.0) for work in libraries] for _ in range(2)]
        default, onednn = map(min, zip(*rounds, strict=True))
        return float(default / onednn)

    def _half_speedups(self) -> dict[str, float]:
        native = [name for name in HALF_DTYPES if name in devices.native_precisions(self._device)]
        if not (self._heaviest and native):
            return {}
        _, function, given = self._heaviest
        # Convolutions in half precision are fast only in this layout, which a recipe then has too.
        args = map_tensors(
            lambda t: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t, given
        )

        def seconds_in(dtype: torch.dtype) -> float:
            def work() -> object:
                return function(*map_tensors(lambda tensor: tensor.to(dtype), args))

            return fastest(work, self._device, _SECONDS_TO_MEASURE)

        full = seconds_in(torch.float32)
        return {name: full / seconds_in(HALF_DTYPES[name]) for name in native}
