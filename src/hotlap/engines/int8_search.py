"""Choosing how to quantize: on the engine that will run it, and on training data alone."""

import heapq
import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from hotlap.engines import onnx_files, shelf
from hotlap.engines.int8 import Quantizer, Scheme
from hotlap.engines.onnx_layers import Layers
from hotlap.engines.session import Session
from hotlap.engines.shapes import Tensors
from hotlap.errors import HotlapError, Rejected, one_line
from hotlap.pytorch.closeness import LOOSE_OUTPUT_BOUND, OUTPUT_BOUND, pooled, worst_gap
from hotlap.report.text import plural
from hotlap.results.models import Footprint

Outputs = list[list[torch.Tensor]]  # for each batch

# The share of the allowed error to aim for, since the held-out check sees other samples.
_AIM = 0.7
# Below this output error no other calibration is worth its time.
_NEGLIGIBLE = 0.01
_MOST_TRIES = 40
_CHOICE = "choice.json"


@dataclass(frozen=True)
class Samples:
    calibration: list[Tensors]
    selection: list[Tensors]
    # From the int8 and the float outputs on `selection`: the relative loss in the metric that is
    # beyond chance. None where there is no metric to go by.
    metric_loss: Callable[[Outputs, Outputs], float | None]
    # Whatever else that loss depends on: the labels, and the metric's name.
    judged_by: Sequence[object] = ()


@dataclass(frozen=True)
class Learned:
    """For quantization-aware training, which quantizes every layer whatever that costs.

    Before it there is no scheme yet. After it the scheme and each layer's input range are fixed.
    """

    scheme: Scheme | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)


class Choice(msgspec.Struct):
    scheme: Scheme
    tries: int
    float_layers: list[str]
    footprint: Footprint
    float_bytes: int


def quantized(
    source: Path,
    first: Scheme,
    open_session: Callable[[Path], Session],
    samples: Callable[[], Samples],
    tolerance: float,
    folder: Path,
    runs_on: str,
    learned: Learned | None = None,
    seconds: float = math.inf,
) -> tuple[Path, Choice]:
    """The best int8 form of `source`. It is kept in `folder`, where later processes find it.

    `runs_on` names the engine and the hardware, which the choice depends on. After `seconds` it
    begins no further try, and makes do with the best so far.
    """
    samples = cache(samples)

    def key() -> str:
        groups = (samples().calibration, samples().selection)
        inputs = [tensor for group in groups for batch in group for tensor in batch]
        files = [source, *onnx_files.weight_files(source)]
        settings = [runs_on, first, tolerance, learned, *samples().judged_by]
        return shelf.digest([*settings, *files, *inputs])

    def choose(partial: Path) -> None:
        search = _Search(source, open_session, samples(), tolerance, partial, seconds)
        if learned and learned.scheme:
            choice = search.keep(learned.scheme, learned.ranges)
        else:
            choice = search.keep(search.best(first, all_layers=learned is not None), {})
        (partial / _CHOICE).write_bytes(msgspec.json.encode(choice))

    shelf.provide(folder, key, choose)
    return folder / onnx_files.FILE, msgspec.json.decode(
        (folder / _CHOICE).read_bytes(), type=Choice
    )


def _typical_error(outputs: Outputs, expected: Outputs) -> tuple[float, str]:
    """And what is furthest off. It is a typical batch's, or that of a channel over all of them."""
    gaps = list(map(worst_gap, outputs, expected))
    found = [(math.sqrt(sum(gap.error**2 for gap in gaps) / len(gaps)), max(gaps).what)]
    if (ours := pooled(outputs)) and (theirs := pooled(expected)):
        found.append(worst_gap(ours, theirs, by_sample=False)[:2])
    return max(found)


@dataclass(frozen=True)
class _Try:
    scheme: Scheme
    error: float
    # As a share of what the checks allow.
    excess: float
    summary: str


class _Search:
    def __init__(
        self,
        source: Path,
        open_session: Callable[[Path], Session],
        samples: Samples,
        tolerance: float,
        folder: Path,
        seconds: float,
    ) -> None:
        self._deadline = time.monotonic() + seconds
        self._source, self._open, self._samples = source, open_session, samples
        self._tolerance, self._folder = tolerance, folder
        self._work = folder / "tries"
        self._work.mkdir()
        self._quantizer = Quantizer(source, samples.calibration, self._work)
        self._layers = Layers(source)
        self._expected = self._outputs(source)
        self._tries = 0

    def best(self, first: Scheme, all_layers: bool) -> Scheme:
        best = self._try(first)
        if not first.symmetric:
            best = self._better(best, replace(first, seven_bit_weights=True))
        if not first.dynamic and best.error > _NEGLIGIBLE:
            best = self._better(best, replace(best.scheme, calibration="percentile"))
        # Beside a layer that spoils everything those choices were chance, so go on from safe ones.
        safe = replace(first, seven_bit_weights=not first.symmetric, products_only=True)
        if best.excess > _AIM and not (first.dynamic or first.symmetric):
            best = self._better(best, safe)
        if best.excess > _AIM and not all_layers:
            best = self._spare_sensitive_layers(best, safe)
        if best.scheme.products_only and best.scheme.seven_bit_weights:
            best = self._better(best, replace(best.scheme, seven_bit_weights=False))
        if best.excess > 1 and not all_layers:
            spared = plural(len(best.scheme.float_nodes), "layer")
            late = ", and there was no time for more" if self._is_late else ""
            raise Rejected(
                f"the best of {plural(self._tries, 'int8 form')}, with {spared} left in float, "
                f"still {best.summary} on training samples{late}"
            )
        return best.scheme

    def keep(self, scheme: Scheme, ranges: Mapping[str, tuple[float, float]]) -> Choice:
        by_tensor = {
            node.input[0]: ranges[layer]
            for node in self._layers.products
            for layer in self._layers.of_node(node)[:1]
            if layer in ranges
        }
        path = self._folder / onnx_files.FILE
        self._quantizer.write(scheme, path, by_tensor)
        shutil.rmtree(self._work)
        footprint = self._open(path).footprint(self._samples.selection[0], onnx_files.size_of(path))
        nodes = [node for node in self._layers.products if node.name in scheme.float_nodes]
        spared = [next(iter(self._layers.of_node(node)), node.name) for node in nodes]
        return Choice(scheme, self._tries, spared, footprint, onnx_files.size_of(self._source))

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _better(self, best: _Try, scheme: Scheme) -> _Try:
        if self._is_late:
            return best
        try:
            other = self._try(scheme)
        except HotlapError:  # not every model suits every scheme
            return best
        return min(best, other, key=lambda each: (max(each.excess, _AIM), each.error))

    def _spare_sensitive_layers(self, best: _Try, start: Scheme) -> _Try:
        """Leave the worst layers in float, one after the other, but at most half of them."""
        names = [node.name for node in self._layers.products]
        spared: tuple[str, ...] = ()
        for name in itertools.islice(self._worst_first(start, names), len(names) // 2):
            spared += (name,)
            best = self._better(best, replace(start, float_nodes=spared))
            if best.excess <= _AIM:
                break
        return best

    def _worst_first(self, scheme: Scheme, names: Sequence[str]) -> Iterator[str]:
        """By the error that each causes alone. Halving groups finds it in a few tries."""
        groups = [(-math.inf, list(names))]
        while groups and self._tries < _MOST_TRIES and not self._is_late:
            _, group = heapq.heappop(groups)
            if len(group) <= 1:
                yield from group
                continue
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                others = tuple(name for name in names if name not in half)
                heapq.heappush(
                    groups, (-self._try(replace(scheme, float_nodes=others)).error, half)
                )

    def _try(self, scheme: Scheme) -> _Try:
        self._tries += 1
        folder = self._work / str(self._tries)
        folder.mkdir()
        try:
            self._quantizer.write(scheme, folder / onnx_files.FILE)
            outputs = self._outputs(folder / onnx_files.FILE)
        except Exception as error:
            raise HotlapError(f"quantizing failed: {one_line(error)}") from None
        shutil.rmtree(folder)
        typical, what = _typical_error(outputs, self._expected)
        loss = self._samples.metric_loss(outputs, self._expected)
        bound = max(OUTPUT_BOUND if loss is None else LOOSE_OUTPUT_BOUND, self._tolerance)
        by_outputs, by_metric = typical / bound, (loss or 0) / max(self._tolerance, 1e-9)
        summary = f"changes the outputs by {typical:.1%} (allowed: {bound:.0%}; {what})"
        if loss and by_metric > by_outputs:
            summary = f"loses {loss:.1%} of the metric (--tolerance is {self._tolerance:.2%})"
        return _Try(scheme, typical, max(by_outputs, by_metric), summary)

    def _outputs(self, path: Path) -> Outputs:
        session = self._open(path)
        return [[output.cpu() for output in session(*each)] for each in self._samples.selection]
