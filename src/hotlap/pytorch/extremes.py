"""Finding, without running a model, the inputs on which a conversion is likeliest to go wrong."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hotlap.pytorch.tensors import map_tensors, tensors_in

# Of the ordinary inputs that are kept, to be compared if time is left.
_MOST_KEPT, _MOST_KEPT_BYTES = 1000, 2**28
_FEWEST_SCANNED, _MOST_SCANNED = 4, 20_000
_SIZE = "size"


class Case(NamedTuple):
    """What a batch gives the model, nested in any way."""

    name: str
    inputs: Any


@dataclass(frozen=True)
class Scan:
    # Those with the smallest or the largest size in some dimension.
    of_extreme_size: list[Case]
    # Those, and the ones with extreme values.
    extremes: list[Case]
    others: list[Case]
    scanned: int
    is_complete: bool


def scan(cases: Iterable[Case], seconds: float) -> Scan:
    deadline, remaining = time.monotonic() + seconds, iter(cases)
    # For each trait, its highest value so far, and the case that has it.
    records: dict[tuple[Any, ...], tuple[float, Case]] = {}
    kept: list[Case] = []
    scanned = kept_bytes = 0
    for scanned, case in enumerate(itertools.islice(remaining, _MOST_SCANNED), 1):
        broken = {
            trait: value
            for trait, value in _traits(case.inputs)
            if trait not in records or value > records[trait][0]
        }
        has_room = len(kept) < _MOST_KEPT and kept_bytes < _MOST_KEPT_BYTES
        if broken or has_room:  # copied, since a loader may fill the same memory again
            copy = Case(case.name, map_tensors(lambda t: t.detach().clone(), case.inputs))
            records |= {trait: (value, copy) for trait, value in broken.items()}
            if has_room:
                kept.append(copy)
                kept_bytes += sum(t.numel() * t.element_size() for t in tensors_in(copy.inputs))
        if scanned >= _FEWEST_SCANNED and time.monotonic() > deadline:
            break
    sized = {id(case): case for trait, (_, case) in records.items() if _SIZE in trait}
    extremes = sized | {id(case): case for _, case in records.values()}
    others = [case for case in kept if id(case) not in extremes]
    is_complete = next(remaining, None) is None
    return Scan(list(sized.values()), list(extremes.values()), others, scanned, is_complete)


def _traits(inputs: Any) -> Iterator[tuple[tuple[Any, ...], float]]:
    """Each measure with both signs, so that the highest values are both of its ends."""
    for index, tensor in enumerate(tensors_in(inputs)):
        for measure, low, high in _ranges(tensor.detach()):
            place = index, tensor.ndim, tensor.dtype, *measure
            yield (*place, "low"), math.inf if math.isnan(low) else -low
            yield (*place, "high"), math.inf if math.isnan(high) else high


def _ranges(tensor: torch.Tensor) -> Iterator[tuple[tuple[Any, ...], float, float]]:
    for dim, size in enumerate(tensor.shape):
        yield (_SIZE, dim), size, size
    if not tensor.numel() or tensor.is_complex() or tensor.layout != torch.strided:
        return
    rows = torch.atleast_1d(tensor if tensor.is_floating_point() else tensor.long())
    low, high = rows.amin(-1), rows.amax(-1)
    yield ("value",), low.min().item(), high.max().item()
    # A fully masked row is all zeros, all ones or all minus infinity, as the convention has it.
    yield ("row",), high.min().item(), low.max().item()
    if tensor.is_floating_point():
        magnitudes = torch.atleast_1d(torch.maximum(-low, high))
        of_samples = magnitudes.reshape(len(magnitudes), -1).amax(1)
        yield ("magnitude",), of_samples.min().item(), of_samples.max().item()
    else:
        counts = rows.count_nonzero(-1)
        yield ("set",), counts.min().item(), counts.max().item()
