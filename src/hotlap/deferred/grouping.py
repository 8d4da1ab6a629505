"""Samples grouped by length, so that attention sees little padding in few calls."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hotlap.deferred.layout import RowIds
from hotlap.deferred.nodes import RowMask
from hotlap.deferred.ragged import Spans, spans_of

# One more call of the kernel costs as much as this many scores, on the CPU.
_SCORES_PER_CALL = 40_000


class Group(NamedTuple):
    samples: RowIds
    # Each [samples, length]. A short sample repeats its first position.
    queries: RowIds
    keys: RowIds
    is_key: RowMask
    # [samples, queries, keys], or None if each query sees each key.
    visible: RowMask | None


class Groups(NamedTuple):
    groups: list[Group]
    # Of all the groups in turn: the rows of queries and keys, and where the needed queries are.
    query_rows: RowIds
    key_rows: RowIds
    results: RowIds


class Grouping:
    """`need` is [samples, queries], with some; `visible` broadcasts to [samples, queries, keys]."""

    def __init__(self, need: RowMask, visible: RowMask, heads: int, in_one: bool) -> None:
        self.need, self.visible, self._heads = need, visible, 0 if in_one else heads
        self._full = np.broadcast_to(visible, (*need.shape, visible.shape[2]))
        is_asked = need.sum(1) > 0
        # The keys that those queries see, as [samples, keys].
        if visible.shape[1] == 1:
            self.keys = np.logical_and(self._full[:, 0], is_asked[:, None])
        else:
            self.keys = np.asarray((self._full & need[:, :, None]).any(1))
        self.keys[is_asked & (self.keys.sum(1) == 0), 0] = True  # hidden, but a kernel needs one

    @cached_property
    def spans(self) -> Spans | None:
        return spans_of(self.need, self.visible, self.keys)

    @cached_property
    def by_length(self) -> Groups:
        need, keys, full = self.need, self.keys, self._full
        groups, places, start = [], np.zeros(need.shape, np.int64), 0
        for samples in _partition(need.sum(1), keys.sum(1), self._heads):
            (queries, is_query), (seen, is_key) = _gathered(need[samples]), _gathered(keys[samples])
            shown = full[samples[:, None, None], queries[:, :, None], seen[:, None]]
            shown = shown & is_key[:, None]
            groups.append(Group(samples, queries, seen, is_key, None if shown.all() else shown))
            owners = np.broadcast_to(samples[:, None], queries.shape)
            places[owners[is_query], queries[is_query]] = start + np.flatnonzero(is_query)
            start += queries.size
        query_rows = [(g.samples[:, None] * need.shape[1] + g.queries).ravel() for g in groups]
        key_rows = [(g.samples[:, None] * keys.shape[1] + g.keys).ravel() for g in groups]
        return Groups(groups, np.concatenate(query_rows), np.concatenate(key_rows), places[need])


def _partition(queries: RowIds, keys: RowIds, heads: int) -> list[RowIds]:
    """Longest first. A group ends where the next few samples would waste more than a call."""
    areas = queries * keys
    order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
    starts = [0]
    for index in range(1, len(order)):
        spared = (areas[order[starts[-1]]] - areas[order[index]]) * min(len(order) - index, 8)
        if spared * heads > _SCORES_PER_CALL:
            starts.append(index)
    return np.split(order, starts[1:])


def _gathered(marked: RowMask) -> tuple[RowIds, RowMask]:
    """The marked positions of each row, and which entries are such and not filling."""
    counts = marked.sum(1, keepdims=True)
    positions = np.argsort(~marked, axis=1, kind="stable")[:, : counts.max()]
    is_marked = np.arange(positions.shape[1]) < counts
    return np.where(is_marked, positions, positions[:, :1]), is_marked
