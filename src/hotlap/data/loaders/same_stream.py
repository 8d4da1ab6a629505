"""Holding a loader to the stream of samples that the user's own gives."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from hotlap.data import sources
from hotlap.data.batched import BatchedImages
from hotlap.data.fetching.dataset import device_of
from hotlap.data.loaders.apart import apart
from hotlap.data.loaders.reach import Reach
from hotlap.data.loaders.rows import Row
from hotlap.data.loaders.streams import Pass, Reading, has_indices, read, takes_any_size
from hotlap.errors import Rejected
from hotlap.report.text import plural

# Over whole batches, since a collate function may draw once for all the samples of one.
_STANDARD_ERRORS = 4
_PLAINLY_REPEATED_BATCHES = 4
_PLAINLY_VARIED_BATCHES = 18
# A GPU divides by multiplying with the reciprocal.
_GPU_ROUNDING = 1e-5


def check_stream(given: Iterable[Any], tuned: Iterable[Any]) -> str:
    """What `tuned` was seen to keep of `given`'s stream. Raises Rejected if it lost something."""
    size = getattr(tuned, "batch_size", None)
    if size and isinstance(given, DataLoader) and given.batch_size not in (size, None):
        given = sources.with_batch_size(given, size)
    is_indexed = has_indices(given) and has_indices(tuned)
    are_batched = all(getattr(each, "batch_sampler", None) is not None for each in (given, tuned))
    collates = [getattr(each, "collate_fn", None) for each in (given, tuned)]
    how = Reading(
        is_indexed,
        is_in_pieces=are_batched and isinstance(given, DataLoader) and takes_any_size(given),
        is_uncollated=are_batched and not is_indexed and collates[0] is collates[1],
    )
    theirs = _read(given, how, None)
    ours = _read(tuned, how, theirs)
    length, given_length = map(sources.epoch_length, (tuned, given))
    if is_indexed and length != given_length:
        raise Rejected(f"the number of its batches in an epoch is {length}, not {given_length}")
    is_whole = all(each.is_whole for each in theirs)
    dataset = getattr(tuned, "dataset", None)
    rounding = dataset.rounding if isinstance(dataset, BatchedImages) else 0.0
    if _batches_on_gpu(dataset):
        rounding = _GPU_ROUNDING
    # Neither the start of a stream, nor one that drops samples at random, can be matched up.
    sizes = {len(each.rows) for each in (theirs[0], *theirs[2:])}
    is_matched = (is_indexed or is_whole) and len(sizes) == 1
    fixed, drawn = _columns(theirs, is_indexed, is_matched)
    if is_matched:
        for found, expected in zip(ours, theirs, strict=True):
            _require_same_samples(found.rows, expected.rows, fixed, is_indexed, rounding)
    _require_same_variety(ours, theirs, drawn, both_ways=is_matched)
    if is_matched and is_indexed:
        _require_alike(ours, theirs, drawn)
    return _summary(ours, theirs, drawn, is_matched, is_whole)


def _batches_on_gpu(dataset: object) -> bool:
    device = device_of(dataset)
    return device is not None and device.type != "cpu"


def _read(source: Iterable[Any], how: Reading, like: list[Pass] | None) -> list[Pass]:
    if isinstance(source, DataLoader) and torch.accelerator.is_available():
        arrays = Reach.of(source).arrays.values()
        on_device = any(isinstance(each, torch.Tensor) and not each.is_cpu for each in arrays)
        on_device |= _batches_on_gpu(source.dataset)
        if on_device or (source.pin_memory and not how.is_uncollated):
            return read(source, how, like)  # a forked process can't use the GPU
    return apart(read, source, how, like)


def _columns(passes: list[Pass], is_indexed: bool, is_matched: bool) -> tuple[list[str], list[str]]:
    """The parts of a sample that are the same whenever an epoch is read again, and the others."""
    names = sorted({name for each in passes for row in each.rows for name in row})
    if not is_matched:
        return [], names

    def is_fixed(name: str) -> bool:
        first, *again = (_keys(each.rows, [name]) for each in (passes[0], *passes[2:]))
        return all(a == first if is_indexed else sorted(a) == sorted(first) for a in again)

    fixed = [name for name in names if is_fixed(name)]
    return fixed, [name for name in names if name not in fixed]


def _keys(rows: Sequence[Row], names: Sequence[str]) -> list[bytes]:
    return [b"".join(row[name].digest for name in names if name in row) for row in rows]


def _require_same_samples(
    ours: list[Row], theirs: list[Row], fixed: list[str], in_order: bool, rounding: float
) -> None:
    if len(ours) != len(theirs):
        deed = "drops" if len(ours) < len(theirs) else "adds"
        raise Rejected(f"its loader {deed} samples: it gives {len(ours)} for {len(theirs)}")
    if rounding:
        fixed = [name for name in fixed if not _is_within(ours, theirs, name, rounding)]
    found, expected = _keys(ours, fixed), _keys(theirs, fixed)
    if missing := (Counter(expected) - Counter(found)).total():
        share = f"{missing:,} of {plural(len(theirs), 'sample')}"
        if set(found) <= set(expected):
            raise Rejected(f"its loader repeats some samples, in the place of {share}")
        if all(sorted(_keys(ours, [name])) == sorted(_keys(theirs, [name])) for name in fixed):
            raise Rejected(f"its loader pairs {share} with another's label")
        raise Rejected(f"its loader gives other values or labels for {share}")
    if in_order and found != expected:
        raise Rejected("its loader gives the samples in another order")


def _is_within(ours: list[Row], theirs: list[Row], name: str, rounding: float) -> bool:
    return all(_gap(a, b, name) <= rounding for a, b in zip(ours, theirs, strict=True))


def _gap(ours: Row, theirs: Row, name: str) -> float:
    if name not in ours or name not in theirs:
        return 0.0 if (name in ours) == (name in theirs) else math.inf
    return float(np.abs(ours[name].sketch - theirs[name].sketch).mean())


def _require_same_variety(
    ours: list[Pass], theirs: list[Pass], drawn: list[str], both_ways: bool
) -> None:
    for names in ([drawn] if len(drawn) > 1 else []) + [[name] for name in drawn]:
        found, expected = _new_shares(ours, names), _new_shares(theirs, names)
        pairs = [
            pair for a, b in zip(found, expected, strict=True) for pair in zip(a, b, strict=False)
        ]
        lost = _standard_errors([(b > a) - (b < a) for a, b in pairs])
        # Slow data gives too few batches for the statistics.
        is_plain = all(b == 1 for _, b in pairs) and (
            sum(a < 0.5 for a, _ in pairs) >= max(_PLAINLY_REPEATED_BATCHES, len(pairs) / 3)
        )
        varied = [_varied_batches(passes, names) for passes in (ours, theirs)]
        is_frozen = not varied[0] and varied[1] >= _PLAINLY_VARIED_BATCHES
        is_less = lost > _STANDARD_ERRORS or is_plain or is_frozen
        if is_less or (both_ways and -lost > _STANDARD_ERRORS):
            counts = [
                len({key for each in passes for key in _keys(each.rows, names)})
                for passes in (ours, theirs)
            ]
            raise Rejected(
                f"its loader's samples vary {'less' if is_less else 'more'} from epoch to epoch: "
                f"it gave {plural(counts[0], 'distinct sample')}, and the baseline {counts[1]:,}"
            )


def _varied_batches(passes: list[Pass], names: Sequence[str]) -> int:
    """How many differed from the last time that the same epoch was read."""
    return sum(
        _keys(before, names) != _keys(after, names)
        for earlier, later in itertools.pairwise((passes[0], *passes[2:]))
        for before, after in zip(earlier.batches, later.batches, strict=False)
    )


def _new_shares(passes: list[Pass], names: Sequence[str]) -> list[list[float]]:
    """For each batch of each pass, the share of its distinct values that are new."""
    seen: set[bytes] = set()
    shares: list[list[float]] = []
    for each in passes:
        shares.append([])
        for batch in each.batches:
            keys = set(_keys(batch, names))
            shares[-1].append(len(keys - seen) / max(len(keys), 1))
            seen |= keys
    return shares


def _require_alike(ours: list[Pass], theirs: list[Pass], drawn: list[str]) -> None:
    """Each augmented sample must be as near to the baseline's as that is to itself."""
    for name in drawn:
        further = []
        for found, again in zip(ours[2:], theirs[2:], strict=True):
            for batches in zip(found.batches, again.batches, theirs[0].batches, strict=False):
                gaps = [
                    (_gap(a, c, name), _gap(b, c, name)) for a, b, c in zip(*batches, strict=False)
                ]
                further.append(sum((a > b) - (a < b) for a, b in gaps) / max(len(gaps), 1))
        if _standard_errors(further) > _STANDARD_ERRORS:
            raise Rejected(
                "its loader's augmented samples are unlike the baseline's for the same labels"
            )


def _standard_errors(differences: Sequence[float]) -> float:
    """How far their sum is from zero, if each was as likely to have the other sign."""
    return sum(differences) / (math.hypot(*differences) or 1.0)


def _summary(
    ours: list[Pass], theirs: list[Pass], drawn: list[str], is_matched: bool, is_whole: bool
) -> str:
    part = "" if is_whole else f"the first {plural(len(theirs[0].rows), 'sample')} of "
    extent = f"in {part}{len(theirs)} epochs"
    if not is_matched:
        return f"the loader repeats no more samples {extent}; they could not be matched one to one"
    found, expected = ([_keys(each.rows, drawn) for each in both] for both in (ours, theirs))
    if not drawn or found == expected:
        return f"the loader gives the same samples and labels {extent}"
    return (
        f"the loader gives the same samples and labels {extent}, with other random draws that "
        "vary as much"
    )
