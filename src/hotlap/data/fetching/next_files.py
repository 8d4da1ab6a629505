"""Guessing which files the rest of a batch will open, from the lists that its data set holds."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from hotlap.data.fetching.tensors import subsets_of

# How many data sets deep to look, where one holds another and adds its own transform.
_DEPTH = 3


def files_after(path: str, dataset: Any, indices: Sequence[Any]) -> list[str]:
    """Of the samples that follow the one at `path`. A list may hold only a part of each path."""
    found: list[tuple[int, list[str]]] = []
    for names in _columns(dataset, indices, _DEPTH):
        for place, name in enumerate(names):
            if name in path and len(set(names)) > 1:
                before, _, after = path.rpartition(name)
                found.append((len(name), [before + each + after for each in names[place + 1 :]]))
    return max(found, key=lambda each: each[0], default=(0, []))[1]


def _columns(dataset: Any, indices: Sequence[Any], depth: int) -> Iterator[list[str]]:
    """It calls none of the data set's own code."""
    subsets, inner = subsets_of(dataset)
    with suppress(TypeError, LookupError):  # it has keys of its own
        for subset in subsets:
            indices = [subset.indices[index] for index in indices]
        for held in list(vars(inner).values()):
            if type(held) in (list, tuple, np.ndarray):
                with suppress(TypeError, LookupError):
                    rows = (_names_in(held[index]) for index in indices)
                    yield from map(list, zip(*rows, strict=False))
            elif depth > 1 and hasattr(type(held), "__getitem__") and hasattr(held, "__dict__"):
                yield from _columns(held, indices, depth - 1)


def _names_in(row: Any) -> list[str]:
    values = row.values() if type(row) is dict else row if type(row) in (list, tuple) else [row]
    return [os.fspath(value) for value in values if isinstance(value, str | PurePath)]
