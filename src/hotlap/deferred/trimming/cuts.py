"""Cutting a padded batch into pieces with less padding, and putting their outputs together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hotlap.deferred.layout import RowIds
from hotlap.deferred.nodes import RowMask, index_on
from hotlap.deferred.trimming.leaves import tensor_leaves
from hotlap.pytorch.tensors import map_tensors, tensors_in

_MOST_PIECES = 4


class Piece(NamedTuple):
    samples: RowIds
    start: int
    end: int

    @property
    def positions(self) -> int:
        return len(self.samples) * (self.end - self.start)


class Axes(NamedTuple):
    """Of a tensor: the dimensions that count the samples and the positions, if any do."""

    samples: int | None = None
    positions: int | None = None


def pieces_of(real: RowMask, trims_left: bool, call_positions: float) -> list[Piece]:
    """A piece is split in two while that spares more than one more call costs."""
    length = real.shape[1]
    starts = real.argmax(1) * trims_left
    ends = length - real[:, ::-1].argmax(1)
    order = np.argsort(ends - starts, kind="stable")

    def piece(samples: RowIds) -> Piece:
        return Piece(np.sort(samples), int(starts[samples].min()), int(ends[samples].max()))

    def best_split(index: int) -> tuple[int, int, int]:
        lengths = (ends - starts)[parts[index]]
        spared = (lengths[-1] - lengths) * np.arange(1, len(lengths) + 1)
        return int(spared.max()), index, int(spared.argmax()) + 1

    parts = [order]
    while len(parts) < _MOST_PIECES:
        spared, index, at = max(map(best_split, range(len(parts))))
        if spared <= call_positions:
            break
        parts[index : index + 1] = np.split(parts[index], [at])
    return list(map(piece, parts))


def axes_of_input(tensor: torch.Tensor, shape: Sequence[int]) -> Axes:
    if tensor.shape[:2] == tuple(shape):
        return Axes(0, 1)
    if tensor.shape[:2] == tuple(shape)[::-1]:
        return Axes(1, 0)
    return Axes(0) if tensor.shape[:1] == tuple(shape[:1]) else Axes()


def cut(call: Any, piece: Piece, shape: Sequence[int]) -> Any:
    def part(tensor: torch.Tensor) -> torch.Tensor:
        samples, positions = axes_of_input(tensor, shape)
        if samples is not None and len(piece.samples) < shape[0]:
            tensor = tensor.index_select(samples, index_on(tensor.device, piece.samples))
        if positions is not None:
            tensor = tensor.narrow(positions, piece.start, piece.end - piece.start).contiguous()
        return tensor

    return map_tensors(part, call)


def left_out(call: Any, pieces: Sequence[Piece], shape: Sequence[int]) -> tuple[object, ...]:
    """What each input holds where it is cut off. A label there would show as a new value."""
    is_cut = np.ones(shape, bool)
    for samples, start, end in pieces:
        is_cut[samples, start:end] = False
    found: list[object] = []
    for tensor in tensors_in(call):
        axes = axes_of_input(tensor, shape)
        if axes.positions is not None and tensor.ndim == 2:
            values = (tensor.T if axes.samples else tensor)[index_on(tensor.device, is_cut)]
            low, high = map(float, values.detach().float().aminmax())
            found.append(low if low == high else "several")
        found.append((axes, tensor.ndim, tensor.dtype))
    return tuple(found)


def joined(
    outputs: list[Any], pieces: Sequence[Piece], axes: list[Axes], real: RowMask
) -> list[torch.Tensor]:
    """Each output of the whole batch. Of one that has positions, a row for each real token."""
    columns = zip(axes, *map(tensor_leaves, outputs), strict=True)
    return [_joined_parts(parts, pieces, each, real) for each, *parts in columns]


def _joined_parts(
    parts: Sequence[torch.Tensor], pieces: Sequence[Piece], axes: Axes, real: RowMask
) -> torch.Tensor:
    if axes.positions is None and len(parts) == 1:
        return parts[0]
    assert axes.samples is not None
    if axes.positions is None:
        order = np.argsort(np.concatenate([each.samples for each in pieces]))
        together = torch.cat(list(parts), axes.samples)
        return together.index_select(axes.samples, index_on(together.device, order))
    places, start = np.zeros(real.shape, np.int64), 0
    for each in pieces:
        places[each.samples, each.start : each.end] = np.arange(
            start, start := start + each.positions
        ).reshape(len(each.samples), -1)
    rows = torch.cat([by_token(part, axes) for part in parts])
    return rows.index_select(0, index_on(rows.device, places[real]))


def by_token(tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
    return tensor.movedim(tuple(axes), (0, 1)).flatten(0, 1)  # type: ignore[arg-type]
