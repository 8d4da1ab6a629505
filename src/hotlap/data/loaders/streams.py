"""Reading a few epochs of a loader, or of a part of it where they are long."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from hotlap.data.batches import sample_counter
from hotlap.data.loaders.rows import Row, Rows, rows_of
from hotlap.data.sources import reconfigured
from hotlap.machine.flags import seed_everything, seeded

_MOST_BATCHES = 12
# Many small batches tell more than a few large ones, in less time.
_PIECE_SIZE = 16
_MOST_STREAMED_SAMPLES = 2048
_FEWEST_BATCHES = 2
_PASS_SECONDS = 0.6
_ALL_SECONDS = 2.0
# Batches that are read again to see how they vary.
_ENOUGH_REPEATS = 24
_MOST_PASSES = 10


@dataclass
class Pass:
    batches: list[list[Row]] = field(default_factory=list)
    is_whole: bool = False

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in batch]


@dataclass(frozen=True)
class Reading:
    """How to read both loaders."""

    # Give both the same indices, whatever else draws random numbers between them.
    is_indexed: bool
    is_in_pieces: bool
    # Take the samples before they are collated, since the batches are made up differently.
    is_uncollated: bool


class _Indices:
    """The first of a sampler's indices for each epoch, the same whenever it is asked again."""

    def __init__(self, sampler: Iterable[Any], in_pieces: bool) -> None:
        self._sampler, self._in_pieces = sampler, in_pieces
        self._drawn: dict[int, list[Any]] = {}
        self.epoch, self.most = 0, _MOST_BATCHES

    def __iter__(self) -> Iterator[Any]:
        return iter(self.all()[: self.most])

    def __len__(self) -> int:
        return len(self.all()[: self.most])

    def all(self) -> list[Any]:
        """With one more than is ever read, which shows whether the epoch goes on."""
        if self.epoch not in self._drawn:
            with seeded(self.epoch):
                batches = _pieces(self._sampler) if self._in_pieces else self._sampler
                self._drawn[self.epoch] = list(itertools.islice(batches, _MOST_BATCHES + 1))
        return self._drawn[self.epoch]


def _pieces(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield from (
            list(batch)[start : start + _PIECE_SIZE] for start in range(0, len(batch), _PIECE_SIZE)
        )


def takes_any_size(loader: DataLoader[Any]) -> bool:
    """A collate function that never meets a short batch may count on whole ones."""
    meets_short = loader.batch_size is not None and not loader.drop_last
    return loader._auto_collation and (meets_short or loader.collate_fn is default_collate)


def has_indices(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def read(source: Iterable[Any], how: Reading, like: list[Pass] | None = None) -> list[Pass]:
    """The first epoch, the second, and then the first again and again.

    It reads what there is time for, or else as much as `like` has.
    """
    began, passes = time.monotonic(), list[Pass]()
    loader, indices = _prepared(source, how)
    seed_everything(0)
    for number in range(len(like) if like else _MOST_PASSES):
        epoch = int(number == 1)
        for owner in _epoch_owners(source):
            owner.set_epoch(epoch)
        if indices is not None:
            indices.epoch = epoch
            passes.append(_indexed_pass(loader, indices, like[0] if like else None, not passes))
        else:
            passes.append(_streamed_pass(loader, like[number] if like else None))
        if not like and len(passes) > 2 and _is_enough(passes, time.monotonic() - began):
            break
    return passes


def _prepared(source: Iterable[Any], how: Reading) -> tuple[Iterable[Any], _Indices | None]:
    if not isinstance(source, DataLoader):
        return source, None
    settings: dict[str, Any] = {"in_order": True}
    indices = None
    if how.is_indexed:
        indices = _Indices(source._index_sampler, how.is_in_pieces)
        settings["batch_sampler" if source._auto_collation else "sampler"] = indices
    if how.is_uncollated:
        settings |= {"collate_fn": Rows, "pin_memory": False}
    return reconfigured(source, **settings), indices


def _epoch_owners(source: object) -> list[Any]:
    batcher = getattr(source, "batch_sampler", None)
    parts = (getattr(source, "dataset", None), batcher, getattr(batcher, "sampler", None))
    return [each for each in parts if callable(getattr(each, "set_epoch", None))]


def _indexed_pass(
    loader: Iterable[Any], indices: _Indices, like: Pass | None, is_first: bool
) -> Pass:
    found, began = Pass(), time.monotonic()
    if like:
        indices.most = _MOST_BATCHES + 1 if like.is_whole else len(like.batches)
    is_batched = getattr(loader, "batch_sampler", None) is not None
    sizes = [len(each) if is_batched else 1 for each in indices]
    for batch, size in zip(loader, [*sizes, None], strict=False):
        found.batches.append(rows_of(batch, size if _could_hold(batch, size) else None))
        is_late = time.monotonic() - began > _PASS_SECONDS
        if is_first and not like and is_late and len(found.batches) >= _FEWEST_BATCHES:
            indices.most = len(found.batches)
            break
    found.is_whole = len(indices.all()) <= indices.most
    return found


def _could_hold(batch: Any, size: int | None) -> bool:
    """A collate function may leave samples out, or make several of one."""
    return bool(size) and sample_counter(batch, size or 1)(batch) == size


def _streamed_pass(loader: Iterable[Any], like: Pass | None) -> Pass:
    found, began, count = Pass(), None, 0
    most = _MOST_STREAMED_SAMPLES
    if like:  # beyond a whole epoch's end, to see whether there is more
        most = len(like.rows) * (2 if like.is_whole else 1) + like.is_whole
    for batch in loader:
        began = began or time.monotonic()
        found.batches.append(rows_of(batch))
        count += len(found.batches[-1])
        is_late = time.monotonic() - began > _PASS_SECONDS and len(found.batches) > _MOST_BATCHES
        if count >= most or (not like and (is_late or time.monotonic() - began > _ALL_SECONDS)):
            return found
    found.is_whole = True
    return found


def _is_enough(passes: list[Pass], seconds: float) -> bool:
    first, again = ([[f.digest for f in row.values()] for row in passes[i].rows] for i in (0, 2))
    repeats = sum(len(each.batches) for each in passes[2:])
    return first == again or repeats >= _ENOUGH_REPEATS or seconds > _ALL_SECONDS
