"""Telling kinds of Python values apart, and reading them without changing them."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
ARRAYS = (torch.Tensor, np.ndarray, ctypes.Array, ctypes._SimpleCData)


def is_equal(now: Any, before: Any) -> bool:
    return type(now) is type(before) and isinstance(now, PLAIN) and bool(now == before)


def is_handle(found: object) -> bool:
    """As of a file that is opened on first use, which is the way to have one in each worker."""
    return not isinstance(found, PLAIN + CONTAINERS + ARRAYS)


def is_bare_iterator(found: object) -> bool:
    """One whose place is kept in C, where it can't be watched."""
    has_attributes = isinstance(found, IterableDataset) or hasattr(type(found), "__weakref__")
    return isinstance(found, Iterator) and not has_attributes


def is_constant(item: object) -> bool:
    return isinstance(item, PLAIN) or (isinstance(item, tuple) and all(map(is_constant, item)))


def items_of(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def item_at(sequence: Any, index: int) -> Any:
    return sequence[index] if index < len(sequence) else None


def content_of(cell: Any) -> Any:
    with suppress(ValueError):  # it has no value yet
        return cell.cell_contents


def bytes_of(found: Any) -> bytes | None:
    return None if (array := as_array(found)) is None else array.tobytes()


def as_array(found: Any) -> np.ndarray | None:
    """A view of its memory, where NumPy can have one."""
    if isinstance(found, np.ndarray):
        return found
    with suppress(TypeError, RuntimeError, ValueError, BufferError):
        if isinstance(found, torch.Tensor):
            # Unlike .numpy(), this leaves the tensor resizable.
            return np.from_dlpack(found.detach()) if found.is_cpu else None
        return np.frombuffer(found, np.uint8)
    return None
