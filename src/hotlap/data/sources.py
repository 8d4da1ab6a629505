"""Every form of `data` as something that can be iterated again and again, at any batch size."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, SequentialSampler

from hotlap.data import batches
from hotlap.errors import BadInput, Unavailable
from hotlap.report.text import plural

DEFAULT_BATCH_SIZE = 32
_REPLAYED_BATCHES = 32


class Replayable:
    """A one-shot iterator whose first batches are kept, so that reading them loses nothing."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._rest = batches
        self._head: list[Any] = []

    def head(self) -> list[Any]:
        self._head += itertools.islice(self._rest, _REPLAYED_BATCHES - len(self._head))
        return self._head

    def __iter__(self) -> Iterator[Any]:
        yield from list(self._head)
        for batch in self._rest:
            if len(self._head) < _REPLAYED_BATCHES:
                self._head.append(batch)
            yield batch

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayable, (iter(self.head()),)


class StandIns(list[Any]):
    """Batches that only stand in for real data, so their samples may be repeated to any size."""


def as_batches(data: Any, *, shuffle: bool, batch_size: int | None = None) -> Iterable[Any]:
    if is_one_batch(data):
        data = StandIns([data])
    elif is_dataset(data):
        shuffle = shuffle and not isinstance(data, IterableDataset)
        return DataLoader(data, batch_size=batch_size or DEFAULT_BATCH_SIZE, shuffle=shuffle)
    source: Iterable[Any] = data
    return source if batch_size is None else with_batch_size(source, batch_size)


def is_dataset(data: Any) -> bool:
    indexed = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return isinstance(data, Dataset) or (indexed and not isinstance(data, Iterable))


def is_one_batch(data: Any) -> bool:
    if isinstance(data, torch.Tensor | Mapping):
        return True
    if isinstance(data, tuple):
        return any(isinstance(item, torch.Tensor) for item in data)
    if isinstance(data, list) and len(data) == 2:
        # `next(iter(loader))` gives [inputs, target], which two bare batches would not look like.
        first, second = data
        if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
            return (first.shape[1:], first.dtype) != (second.shape[1:], second.dtype)
        return isinstance(second, torch.Tensor)
    if isinstance(data, list) and all(isinstance(item, torch.Tensor) for item in data):
        return len({(item.ndim, item.dtype) for item in data}) > 1
    return False


def with_batch_size(source: Iterable[Any], size: int) -> Iterable[Any]:
    if isinstance(source, DataLoader):
        if type(source.batch_sampler) is not BatchSampler:
            raise Unavailable("the loader makes its own batches, so their size can't be changed")
        if isinstance(counted := _samples_of(source, source.batch_sampler), Sized):
            _require_samples(len(counted), size)
        sampler = copy.copy(source.batch_sampler)
        sampler.batch_size = size
        return reconfigured(source, batch_size=size, batch_sampler=sampler)
    if isinstance(source, StandIns):
        return StandIns(batches.repeated(batch, size) for batch in source)
    if isinstance(source, list | tuple):
        everything = batches.joined(source)
        _require_samples(batches.count_samples(everything), size)
        return list(batches.pieces(everything, size))
    raise Unavailable("the data is an iterable of ready-made batches, whose size is fixed")


def reconfigured(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy of `loader`, of the same class, with other settings."""
    changed = copy.copy(loader)
    # DataLoader forbids assigning some of these, and a subclass may have any constructor.
    vars(changed).update(settings, _iterator=None)
    if changed.num_workers == 0:
        vars(changed).update(prefetch_factor=None, persistent_workers=False, timeout=0)
    elif changed.prefetch_factor is None:
        changed.prefetch_factor = 2
    return changed


def for_one_pass(source: Iterable[Any], mixed: bool) -> Iterable[Any]:
    """`mixed` shuffles a loader that goes in order, since data is often sorted by class."""
    if not isinstance(source, DataLoader):
        return source
    settings: dict[str, Any] = {"persistent_workers": False}
    # Given a batch sampler, the loader's own sampler and batch size are unused defaults.
    batcher = source.batch_sampler
    if mixed and type(batcher) is BatchSampler and isinstance(batcher.sampler, SequentialSampler):
        order = torch.randperm(len(batcher.sampler)).tolist()
        settings["batch_sampler"] = BatchSampler(order, batcher.batch_size, batcher.drop_last)
    return reconfigured(source, **settings)


def dropped_samples(source: Iterable[Any]) -> int:
    """How many samples `drop_last` leaves out of an epoch, where that can be known."""
    batcher = getattr(source, "batch_sampler", None)
    if not (isinstance(source, DataLoader) and type(batcher) is BatchSampler and batcher.drop_last):
        return 0
    return (epoch_length(_samples_of(source, batcher)) or 0) % batcher.batch_size


def _samples_of(loader: DataLoader[Any], batcher: BatchSampler) -> Any:
    """What has the length of an epoch. An iterable data set's sampler is endless."""
    return loader.dataset if isinstance(loader.dataset, IterableDataset) else batcher.sampler


def endless(source: Iterable[Any], on_epoch: Callable[[], None] = lambda: None) -> Iterator[Any]:
    while True:
        on_epoch()
        empty = True
        for batch in source:
            empty = False
            yield batch
        if empty:
            raise BadInput("the data gives no batches")


def epoch_length(source: Iterable[Any]) -> int | None:
    try:
        return len(source)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None


def queue_depth(source: Iterable[Any]) -> int:
    """How many batches the source may have ready before they are asked for."""
    return getattr(source, "num_workers", 0) * (getattr(source, "prefetch_factor", None) or 0)


def _require_samples(count: int, size: int) -> None:
    if count < size:
        raise Unavailable(f"the data has only {plural(count, 'sample')}")
