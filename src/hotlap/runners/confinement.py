"""Confining a loader to samples that it has given before, so that a trial sees a later epoch."""

import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from hotlap.data.loaders.streams import has_indices
from hotlap.data.sources import reconfigured

_MOST_UNSEEN, _REPEATED_BATCHES = 2048, 4

Choice = Callable[[Iterable[Any]], Iterator[Any]]


class Confinement:
    """Of one data set. An epoch keeps its length, so the job can't tell."""

    def __init__(self) -> None:
        # Whether the batches that are asked for from now on hold samples that were given before.
        self.repeats = False
        # After how many batches an epoch ends, to show what comes after it.
        self.most_batches = math.inf
        # Batches that had to be of the other kind than was asked for.
        self.misses = 0
        self.new_batches = 0
        self._unseen: deque[Any] | None = None
        self._seen: deque[Any] = deque(maxlen=_REPEATED_BATCHES)
        self._rng = random.Random(0)
        self._latest: tuple[object, Iterable[Any]] | None = None

    @property
    def is_in_place(self) -> bool:
        return self._unseen is not None

    @property
    def unseen_batches(self) -> int:
        return len(self._unseen or ())

    def of(self, data: Iterable[Any]) -> Iterable[Any]:
        """A confined copy, or `data` itself if it is a stream. It is kept for its workers' sake."""
        if self._latest is None or self._latest[0] is not data:
            self._latest = data, choosing(data, self._choose)
        return self._latest[1]

    def _choose(self, order: Iterable[Any]) -> Iterator[Any]:
        planned = iter(order)
        if self._unseen is None:
            head = list(itertools.islice(planned, _MOST_UNSEEN))
            self._unseen, planned = deque(head), itertools.chain(head, planned)
        # A cache that knows only whole batches must not be credited where the job shuffles.
        shuffles = type(order) is BatchSampler and not isinstance(order.sampler, SequentialSampler)
        for number, batch in enumerate(planned):
            if number >= self.most_batches:
                return
            if self.repeats and self._seen:
                yield self._mixed(len(batch)) if shuffles else self._rng.choice(self._seen)
                continue
            self.misses += self.repeats or not self._unseen
            if self._unseen:
                self._seen.append(batch := self._unseen.popleft())
                self.new_batches += 1
            yield batch

    def _mixed(self, size: int) -> list[Any]:
        indices = [index for batch in self._seen for index in batch]
        return self._rng.sample(indices, min(size, len(indices)))


class _Chosen:
    def __init__(self, order: Any, choose: Choice) -> None:
        self._order, self._choose = order, choose

    def __iter__(self) -> Iterator[Any]:
        return self._choose(self._order)

    def __len__(self) -> int:
        return len(self._order)


def choosing(data: Iterable[Any], choose: Choice) -> Iterable[Any]:
    """The data, with each epoch's batches of indices (or a list's batches) as `choose` has them."""
    if isinstance(data, list | tuple):
        return _Chosen(data, choose)
    if not (isinstance(data, DataLoader) and has_indices(data)):
        return data
    name = "batch_sampler" if data._auto_collation else "sampler"
    return reconfigured(data, **{name: _Chosen(data._index_sampler, choose)})
