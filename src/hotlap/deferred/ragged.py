"""Attention on short packed texts in inference, in a C kernel that sees no padding and no mask.

PyTorch's own kernel spends most of such a call on its many small blocks.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotlap.deferred.nodes import RowMask
from hotlap.nn.building import load_library

# As in ragged.c. With more keys, PyTorch's kernel makes better use of the caches.
_LANES, _MOST_KEYS, _WIDEST = 16, 512, 128


class Spans(NamedTuple):
    """Of the queries that are needed and the keys that they see, each packed in their order."""

    query_starts: NDArray[np.int32]
    key_starts: NDArray[np.int32]
    # Each query sees this many of its sample's first keys.
    counts: NDArray[np.int32]


def spans_of(need: RowMask, visible: RowMask, keys: RowMask) -> Spans | None:
    """None unless each query sees the keys up to some point, as with padding and causal masks."""
    if keys.sum(1).max() > _MOST_KEYS:
        return None
    seen = np.broadcast_to(visible, (*need.shape, keys.shape[1]))[need]
    counts, last = np.count_nonzero(seen, 1), seen.shape[1] - 1 - seen[:, ::-1].argmax(1)
    if not (counts.all() and np.array_equal(keys.cumsum(1)[need.nonzero()[0], last], counts)):
        return None
    starts = (np.concatenate([[0], each.sum(1).cumsum()]).astype(np.int32) for each in (need, keys))
    return Spans(next(starts), next(starts), counts.astype(np.int32))


def suits(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Each is [tokens, heads, features]."""
    tensors, width = (query, key, value), query.shape[2]
    return (
        all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
        and key.shape == value.shape
        and not (width % _LANES or width > _WIDEST)
    )


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spans: Spans, scale: float
) -> torch.Tensor:
    library = kernel()
    assert library
    query, key, value = (each.contiguous() for each in (query, key, value))
    out = torch.empty_like(query)
    library.attention(
        *(each.data_ptr() for each in (query, key, value, out)),
        *(each.ctypes.data for each in spans),
        *(len(spans.key_starts) - 1, query.shape[1], *key.shape[1:]),
        torch.get_num_threads(),
        scale,
    )
    return out


@cache
def kernel() -> ctypes.CDLL | None:
    """None without AVX-512 or a C compiler."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    try:
        library = load_library(Path(__file__).with_name("ragged.c"), "ragged")
    except OSError:
        return None
    library.attention.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_int64] * 5 + [ctypes.c_float]
    library.attention.restype = None
    return library
