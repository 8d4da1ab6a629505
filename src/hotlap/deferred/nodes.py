"""Deferred results. Each is a matrix with a row for each token, of which it may hold only some."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotlap.deferred.layout import Layout, RowIds, Split, merged, separated, split_for
from hotlap.deferred.tape import Ambient, Tape, for_other_knobs

RowMask = NDArray[np.bool_]
Needs = list[tuple["Node", RowMask]]
# The rows that it needs of other nodes, and what computes its own once those exist.
Plan = tuple[Needs, Callable[[], torch.Tensor]]

_ORDER = itertools.count()


class Claim:
    """Held by each tensor of the user's that shows a node, which meanwhile keeps its rows."""


class Node:
    # Its rows are kept, since computing them again would give other values.
    is_random = False
    # Any row of it needs all the rows of its inputs.
    is_indivisible = False
    # Multiply-adds for each row.
    work = 0
    is_output_layer = False
    # A result that depends on it was computed without it, so its gradient would be incomplete.
    is_skipped = False
    # The rows that it holds: as they were computed, and all together with their numbers.
    pieces: list[tuple[RowIds, torch.Tensor]]
    data: Any
    _ids: RowIds

    def __init__(self, tape: Tape, rows: int, device: torch.device) -> None:
        self.tape, self.rows, self.device = tape, rows, device
        self.order, self.ambient = next(_ORDER), Ambient.now(device.type)
        self.sources: Sequence[Source] = ()
        self._claim: Callable[[], Claim | None] = lambda: None
        self.forget()

    def plan(self, need: RowMask) -> Plan:
        raise NotImplementedError

    def real_rows(self, of_sources: list[RowMask]) -> RowMask:
        """Those that aren't padding, going by what attention lets be seen."""
        return np.logical_and.reduce([self.all_rows(), *of_sources])

    def all_rows(self) -> RowMask:
        return np.ones(self.rows, bool)

    def claim(self) -> Claim:
        if (claim := self._claim()) is None:
            self._claim = weakref.ref(claim := Claim())
        return claim

    @property
    def is_claimed(self) -> bool:
        return self._claim() is not None

    @property
    def is_complete(self) -> bool:
        return len(self._ids) == self.rows

    def missing(self, need: RowMask) -> RowMask:
        if not self.pieces:
            return need
        missing = need.copy()
        missing[self._ids] = False
        return missing

    def store(self, ids: RowIds, data: torch.Tensor) -> None:
        self.pieces.append((ids, data))
        if len(self.pieces) > 1:
            ids, data = np.concatenate([self._ids, ids]), torch.cat([self.data, data])
        self._ids, self.data = ids, data

    def forget(self) -> None:
        self.pieces, self.data, self._ids = [], None, _NO_IDS

    def release_inputs(self) -> None:
        """It is complete and stays so. Whatever it was computed from can go."""
        self.sources = ()

    def positions(self, ids: RowIds) -> torch.Tensor | None:
        """Where these rows are in `data`. None if that is just what it holds."""
        if len(ids) == len(self._ids) and np.array_equal(ids, self._ids):
            return None
        places = np.full(self.rows, -1)
        places[self._ids] = np.arange(len(self._ids))
        return index_on(self.device, places[ids])


_NO_IDS = np.zeros(0, np.int64)


class Given(Node):
    """An ordinary tensor, which has all its rows."""

    def __init__(self, tape: Tape, data: torch.Tensor) -> None:
        super().__init__(tape, len(data), data.device)
        self.store(np.arange(len(data)), data)


class Source(NamedTuple):
    """A node as one operator reads it."""

    node: Node
    # The node's row for each of the operator's tokens. None where they are the same.
    rows: RowIds | None
    in_row: Layout
    is_detached: bool = False

    def needs(self, need: RowMask) -> tuple[Node, RowMask]:
        if self.rows is None:
            return self.node, need
        of_node = np.zeros(self.node.rows, bool)
        of_node[self.rows[need]] = True
        return self.node, of_node

    def take(self, ids: RowIds) -> torch.Tensor:
        positions = self.node.positions(ids if self.rows is None else self.rows[ids])
        data = self.node.data.detach() if self.is_detached else self.node.data
        if positions is not None and len(positions) < len(data):
            return columns(data.index_select(0, positions), self.in_row)
        data = columns(data, self.in_row)
        return data if positions is None else data.index_select(0, positions)


class Ref(NamedTuple):
    """A tensor, as a view of a node."""

    node: Node
    layout: Layout
    is_detached: bool = False

    @property
    def split(self) -> Split:
        return split_for(self.layout.shape, (self.layout,))

    def source(self, split: Split) -> Source:
        return Source(self.node, *separated(self.layout, split, self.node.rows), self.is_detached)

    def needs(self) -> tuple[Node, RowMask]:
        split = self.split
        return self.source(split).needs(np.ones(math.prod(split.tokens), bool))

    def dense(self) -> torch.Tensor:
        """Once the node has what it `needs`."""
        split = self.split
        rows = self.source(split).take(np.arange(math.prod(split.tokens)))
        parts = rows.reshape(split.tokens + split.features)
        return parts.permute(split.undoing_order).reshape(split.shape)


class RowWise(Node):
    """An operator that treats each token alone."""

    def __init__(
        self,
        tape: Tape,
        rows: int,
        function: Callable[..., torch.Tensor],
        sources: Sequence[Source],
    ) -> None:
        super().__init__(tape, rows, sources[0].node.device)
        self.function: Any = function
        self.sources = sources
        # Where a mask wipes out the first source: the tokens at which it doesn't.
        self.unmasked: Callable[[], RowMask] | None = None
        # Of a linear layer: its weight as [outputs, inputs], and its bias.
        self.linear: tuple[torch.Tensor, torch.Tensor | None] | None = None
        self.is_cast = False

    def plan(self, need: RowMask) -> Plan:
        ids, (first, *others) = np.flatnonzero(need), self.sources
        read = need & self.unmasked() if self.unmasked else need

        def compute() -> torch.Tensor:
            if read is need or read[ids].all():
                rows = first.take(ids)
            else:
                rows = spread(first.take(np.flatnonzero(read)), np.flatnonzero(read[ids]), len(ids))
            more = [each.take(ids) for each in others]
            with for_other_knobs():
                result: torch.Tensor = self.function(rows, *more)
            return result

        return [first.needs(read), *(each.needs(need) for each in others)], compute

    def release_inputs(self) -> None:
        self.sources, self.function, self.linear, self.unmasked = (), None, None, None


class Whole(Node):
    """An operator that runs just as it was written, if its result is ever read."""

    is_indivisible = True

    def __init__(
        self, tape: Tape, like: torch.Tensor, function: Callable[..., Any], inputs: Sequence[Ref]
    ) -> None:
        super().__init__(tape, math.prod(like.shape[:-1]), inputs[0].node.device)
        self.function: Any = function
        self.inputs = inputs
        # What it is known to be on the way from queries and keys to attention's weights.
        self.scores: Any = None
        self.held: Claim | None = None

    def plan(self, need: RowMask) -> Plan:
        def compute() -> torch.Tensor:
            result: torch.Tensor = self.function(*(each.dense() for each in self.inputs))
            return result.reshape(self.rows, -1)

        return [each.needs() for each in self.inputs], compute

    def release_inputs(self) -> None:
        self.inputs, self.function, self.scores, self.held = (), None, None, None


def columns(data: torch.Tensor, in_row: Layout) -> torch.Tensor:
    """Each row of `data` in the shape of `in_row`."""
    count, shape, factors = len(data), in_row.shape, list(itertools.chain(*in_row.dims))
    stepping, start = merged(each for each in factors if each.column_step), in_row.first_column
    width, size = math.prod(data.shape[1:]), math.prod(each.size for each in stepping)
    if len(stepping) > 1 or (stepping and stepping[0].column_step != 1):
        data = data.reshape(count, width).contiguous()
        sizes, _, steps = zip(*stepping, strict=True)
        data = data.as_strided((count, *sizes), (width, *steps), data.storage_offset() + start)
    elif size != width:
        data = data.reshape(count, width).narrow(1, start, size)
    if size != math.prod(shape):
        data = data.reshape(count, *(each.size if each.column_step else 1 for each in factors))
        data = data.expand(count, *(each.size for each in factors))
    return data if data.shape[1:] == shape else data.reshape(count, *shape)


def spread(rows: torch.Tensor, ids: RowIds, count: int) -> torch.Tensor:
    """These rows at those places, among zeros."""
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, index_on(rows.device, ids), rows)


def index_on(device: torch.device, ids: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(ids).to(device)
