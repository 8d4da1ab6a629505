"""A batch as one small record for each sample, so that streams of samples can be compared."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from hotlap.data.batches import count_samples
from hotlap.data.loaders.values import PLAIN

_SKETCHED = 16
_DEEPEST = 8


class Field(NamedTuple):
    digest: bytes
    # The means of equal stretches of its numbers, which tell how far apart two samples are.
    sketch: np.ndarray


Row = dict[str, Field]


class Rows:
    """As a collate function, it describes the samples as they are, before any padding."""

    def __init__(self, samples: Any) -> None:
        self.rows = [{name: _field(leaf) for name, leaf in _leaves(each)} for each in samples]


def rows_of(batch: Any, count: int | None = None) -> list[Row]:
    """What isn't laid out by sample goes into every row."""
    if isinstance(batch, Rows):
        return batch.rows
    count = count or count_samples(batch)
    rows: list[Row] = [{} for _ in range(count)]
    for name, leaf in _leaves(batch, count=count):
        is_array = isinstance(leaf, torch.Tensor | np.ndarray)
        by_sample = leaf.shape[:1] == (count,) if is_array else isinstance(leaf, list | tuple)
        fields = [_field(each) for each in leaf] if by_sample else [_field(leaf)] * count
        for row, field in zip(rows, fields, strict=True):
            row[name] = field
    return rows


def digest_of(anything: Any) -> bytes:
    return _field(anything).digest


def _leaves(
    tree: Any, name: str = "", count: int = -1, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """A list of `count` items inside a batch has one for each sample, and stays whole."""
    parts: Mapping[Any, Any]
    if isinstance(tree, torch.Tensor):
        tree = tree.detach().cpu()
        yield name, tree if tree.layout == torch.strided else tree.to_dense()
        return
    if isinstance(tree, Mapping):
        parts = tree
    elif isinstance(tree, list | tuple):
        is_of_samples = len(tree) == count and (depth > 0 or count > 3)
        is_of_samples &= len({type(item) for item in tree}) == 1
        if is_of_samples:
            yield name, tree
            return
        if depth and all(isinstance(item, PLAIN) for item in tree):
            yield name, repr(tree)
            return
        parts = dict(enumerate(tree))
    elif isinstance(tree, Image.Image):
        yield name, np.asarray(tree)
        return
    elif hasattr(tree, "__dict__") and not isinstance(tree, np.ndarray | type) and depth < _DEEPEST:
        parts = vars(tree)
    else:
        yield name, tree
        return
    for key, part in parts.items():
        yield from _leaves(part, f"{name}[{key!r}]", count, depth + 1)


def _field(value: Any) -> Field:
    digest, numbers = hashlib.blake2b(digest_size=12), [np.zeros(0)]
    for _, leaf in _leaves(value):
        if isinstance(leaf, torch.Tensor):
            digest.update(str(leaf.dtype).encode())
            if leaf.is_nested:
                leaf = torch.cat([part.flatten() for part in leaf.unbind()])
            leaf = (
                leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf
            ).numpy()
        if isinstance(leaf, np.ndarray | int | float) and np.asarray(leaf).dtype.kind in "biuf":
            array = np.asarray(leaf)
            digest.update(str(array.shape).encode() + array.tobytes())
            numbers.append(array.reshape(-1))
        elif isinstance(leaf, np.ndarray):
            digest.update(repr(leaf.tolist()).encode())
        else:  # another object's repr may be its address
            digest.update(repr(leaf if isinstance(leaf, PLAIN) else type(leaf)).encode())
    return Field(digest.digest(), _sketch(np.concatenate(numbers)))


def _sketch(numbers: np.ndarray) -> np.ndarray:
    if not len(numbers):
        return np.zeros(_SKETCHED)
    starts = np.arange(_SKETCHED) * len(numbers) // _SKETCHED
    sizes = np.maximum(np.diff(starts, append=len(numbers)), 1)
    return np.add.reduceat(np.where(np.isfinite(numbers), numbers, 0), starts) / sizes
