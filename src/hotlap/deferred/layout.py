"""Where each element of a tensor lies in a matrix that has one row for each token.

Strides can't say that: a dimension may run over samples and heads at once. So a dimension is a
product of factors, each of which steps through either rows or columns. A reshape never copies.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
RowIds = NDArray[np.int64]

CACHED_LAYOUTS = 2048


class NoRule(Exception):
    """This use of the function can't be deferred."""


class Factor(NamedTuple):
    size: int
    # Both steps are zero where it is broadcast.
    row_step: int = 0
    column_step: int = 0

    def scaled(self, size: int, by: int) -> "Factor":
        return Factor(size, self.row_step * by, self.column_step * by)


Dim = tuple[Factor, ...]


class Layout(NamedTuple):
    dims: tuple[Dim, ...]
    first_row: int = 0
    first_column: int = 0

    @property
    def shape(self) -> Shape:
        return tuple(map(_size, self.dims))

    def permuted(self, order: Sequence[int]) -> "Layout":
        return self._replace(dims=tuple(self.dims[index] for index in order))

    def expanded(self, shape: Shape) -> "Layout":
        dims = ((),) * (len(shape) - len(self.dims)) + self.dims
        pairs = zip(dims, shape, strict=True)
        return self._replace(dims=tuple(dim or merged([Factor(size)]) for dim, size in pairs))


def matrix(tokens: Shape, features: Shape) -> Layout:
    rows, width = Factor(math.prod(tokens), 1, 0), Factor(math.prod(features), 0, 1)
    return reshaped(Layout(((rows,), (width,))), tokens + features)


def merged(factors: Iterable[Factor]) -> Dim:
    found: list[Factor] = []
    for factor in factors:
        if found and found[-1][1:] == factor.scaled(0, factor.size)[1:]:
            found[-1] = factor.scaled(found[-1].size * factor.size, 1)
        elif factor.size != 1:
            found.append(factor)
    return tuple(found)


@lru_cache(CACHED_LAYOUTS)
def reshaped(layout: Layout, shape: Shape) -> Layout:
    waiting, dims = list(merged(chain(*layout.dims)))[::-1], []
    for size in shape:
        dim = []
        while size > 1:
            factor = waiting.pop()
            if size % factor.size:
                if factor.size % size:
                    raise NoRule
                waiting.append(factor.scaled(factor.size // size, 1))
                factor = factor.scaled(size, factor.size // size)
            dim.append(factor)
            size //= factor.size
        dims.append(tuple(dim))
    return layout._replace(dims=tuple(dims))


def telling_strides(shape: Shape) -> Shape:
    """Strides so far apart that those of any view show which dimension each came from."""
    return tuple(math.prod(2 * size for size in shape[index + 1 :]) for index in range(len(shape)))


@lru_cache(CACHED_LAYOUTS)
def viewed(layout: Layout, shape: Shape, strides: Shape, offset: int) -> Layout:
    """The view that has this geometry, when taken of a tensor with `telling_strides`."""
    own, dims = telling_strides(layout.shape), []
    row, column = layout.first_row, layout.first_column
    for dim, stride in zip(layout.dims, own, strict=True):
        start, offset = divmod(offset, stride)
        for factor in reversed(dim):
            start, index = divmod(start, factor.size)
            row, column = row + index * factor.row_step, column + index * factor.column_step
    for size, stride in zip(shape, strides, strict=True):
        if size == 1 or not stride:
            dims.append(merged([Factor(size)]))
            continue
        source = next(index for index, each in enumerate(own) if each <= stride)
        dim, (step, rest) = merged(layout.dims[source]), divmod(stride, own[source])
        if not size or rest or (size != _size(dim) and len(dim) != 1):
            raise NoRule
        dims.append(dim if size == _size(dim) else (dim[0].scaled(size, step),))
    return Layout(tuple(dims), row, column)


class Split(NamedTuple):
    """A tensor's dimensions, cut into parts that count either tokens or features."""

    parts: tuple[tuple[tuple[int, bool], ...], ...]
    shape: Shape
    # The sizes of all parts, and the order that puts the tokens' first.
    fine: Shape
    order: Shape
    tokens: Shape
    features: Shape

    @property
    def undoing_order(self) -> Shape:
        return tuple(sorted(range(len(self.order)), key=self.order.__getitem__))

    @property
    def tokens_first(self) -> "Split":
        flat = list(chain(*self.parts))
        return split_into(tuple((flat[index],) for index in self.order))

    def with_width(self, size: int) -> "Split":
        """With a last dimension of that many features."""
        return split_into((*self.parts[:-1], ((size, False),)))


@lru_cache(CACHED_LAYOUTS)
def split_into(parts: tuple[tuple[tuple[int, bool], ...], ...]) -> Split:
    flat = list(chain(*parts))
    return Split(
        parts,
        shape=tuple(math.prod(size for size, _ in each) for each in parts),
        fine=tuple(size for size, _ in flat),
        order=tuple(sorted(range(len(flat)), key=lambda index: not flat[index][1])),
        tokens=tuple(size for size, is_token in flat if is_token),
        features=tuple(size for size, is_token in flat if not is_token),
    )


@lru_cache(CACHED_LAYOUTS)
def split_for(shape: Shape, layouts: tuple[Layout, ...]) -> Split:
    """As the layouts have it. Where they don't tell, only the last dimension is features."""
    parts = []
    for index, size in enumerate(shape, -len(shape)):
        dims = (each.dims[index] for each in layouts if len(each.dims) >= -index)
        if dim := next((d for d in dims if any(f.row_step or f.column_step for f in d)), None):
            runs = groupby(dim, key=lambda factor: bool(factor.row_step))
            parts.append(tuple((_size(run), is_token) for is_token, run in runs))
        else:
            parts.append(((size, index != -1),))
    return split_into(tuple(parts))


@lru_cache(CACHED_LAYOUTS)
def layout_of(split: Split) -> Layout:
    """Of a result that is computed as a matrix of these tokens and features."""
    tokens_first = matrix(split.tokens, split.features)
    return reshaped(tokens_first.permuted(split.undoing_order), split.shape)


@lru_cache(CACHED_LAYOUTS)
def separated(layout: Layout, split: Split, rows: int) -> tuple[RowIds | None, Layout]:
    """Each token's row, or None if those are all the rows in order; and the layout in a row."""
    dims = reshaped(layout.expanded(split.shape), split.fine).permuted(split.order).dims
    tokens, features = merged(chain(*dims[: len(split.tokens)])), dims[len(split.tokens) :]
    if any(each.column_step for each in tokens) or any(each.row_step for each in chain(*features)):
        raise NoRule
    in_row = Layout(features, 0, layout.first_column)
    if tokens == merged([Factor(rows, 1, 0)]):
        return None, in_row
    ids = np.array([layout.first_row], np.int64)
    for factor in tokens:
        ids = (ids[:, None] + np.arange(factor.size) * factor.row_step).ravel()
    return ids, in_row


def _size(dim: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in dim)
