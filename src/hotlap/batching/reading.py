"""A DataLoader that fetches its next samples early, and still yields them one at a time."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from hotlap.data.loaders.mentions import is_library
from hotlap.data.loaders.reach import Reach
from hotlap.data.loaders.streams import has_indices
from hotlap.data.sources import reconfigured
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.tensors import tensors_in

_MOST_SAMPLES, _MOST_BYTES = 32, 2**23
# The first samples are fetched on time. They show what fetching and the loop do to the data set.
_WATCHED_SAMPLES = 3
# Large arrays are read for changes then, and again each time the epoch is this many times as old.
_THOROUGH_FACTOR = 16


@dataclass(eq=False)
class Sample:
    batch: Any
    # By model: what that is expected to be given for it, and what it then returns.
    answers: dict[int, Any] = field(default_factory=dict)


@dataclass
class Window:
    """What the loaders and the models of a job share."""

    on_giving_way: Callable[[str], None]
    # The sample that the loop was given last, and those that it will get next.
    current: Sample | None = None
    upcoming: deque[Sample] = field(default_factory=deque)
    # A model has been called on the current sample, so the next ones are of use.
    is_wanted: bool = False
    size: int = 1
    obstacle: str = ""

    def give_way(self, reason: str) -> None:
        if not self.obstacle:
            self.obstacle = reason
            self.on_giving_way(reason)


def can_read_ahead(loader: object) -> bool:
    """A stream or a sampler of the user's may depend on what the loop has done so far."""
    if not (isinstance(loader, DataLoader) and has_indices(loader)):
        return False
    batcher = loader.batch_sampler
    return (
        type(batcher) is BatchSampler
        and batcher.batch_size == 1
        and is_library(type(batcher.sampler).__module__)
        and getattr(batcher.sampler, "generator", None) is None
        and type(loader)._get_iterator is DataLoader._get_iterator
    )


def reading_ahead(loader: DataLoader[Any], window: Window) -> DataLoader[Any]:
    changed, plain = reconfigured(loader, _window=window), type(loader)
    changed.__class__ = _loader_class(plain)  # type: ignore[arg-type]
    return changed


@cache
def _loader_class(kind: type) -> type:
    def get_iterator(loader: Any) -> Any:
        return (_FromWorkers if loader.num_workers else _InProcess)(loader)

    return type(kind.__name__, (kind,), {"_get_iterator": get_iterator})


class _Ahead:
    def __init__(self, loader: Any) -> None:
        self._window: Window = loader._window
        self._ready: deque[Sample] = deque()
        super().__init__(loader)  # type: ignore[call-arg]

    def _next_data(self) -> Any:
        window = self._window
        is_wanted, window.is_wanted, window.current = window.is_wanted, False, None
        self._drop_stale()
        if self._ready:
            sample = self._ready.popleft()
        else:
            sample = Sample(self._fetch_now())
            held = sum(t.nbytes for t in tensors_in(sample.batch) if has_plain_memory(t))
            window.size = max(1, min(_MOST_SAMPLES, _MOST_BYTES // max(held, 1)))
            if is_wanted and not window.obstacle:
                self._fetch_early(window.size - 1)
        window.current, window.upcoming = sample, self._ready
        return sample.batch

    def _drop_stale(self) -> None:
        pass

    def _fetch_now(self) -> Any:
        raise NotImplementedError

    def _fetch_early(self, count: int) -> None:
        raise NotImplementedError


class _FromWorkers(_Ahead, _MultiProcessingDataLoaderIter):
    """They run ahead of the loop anyway, on copies of the data set."""

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._ready.clear()
        self._error: Exception | None = None
        super()._reset(loader, first_iter)

    def _fetch_now(self) -> Any:
        if error := self._error:
            self._error = None
            raise error
        return _MultiProcessingDataLoaderIter._next_data(self)

    def _fetch_early(self, count: int) -> None:
        try:
            for _ in range(count):
                self._ready.append(Sample(self._fetch_now()))
        except Exception as error:  # the end, too, must wait for its turn
            self._error = error


class _InProcess(_Ahead, _SingleProcessDataLoaderIter):
    """Fetching early is the same as fetching on time if it changes nothing and draws no random
    number, and if the loop changes nothing that it reads."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._loader, self._reach = loader, Reach({})
        # Of the samples that are ready, and then of any that must be fetched again.
        self._indices: deque[Any] = deque()
        self._handed = self._next_look = 0
        self._contents: dict[str, int] = {}
        self._last_batch: Any = None

    def _next_data(self) -> Any:
        batch = super()._next_data()
        self._indices.popleft()
        self._handed += 1
        if self._handed == 1:  # only now, since it may set things up on first use
            self._reach = Reach.of(self._loader)
            self._contents, self._next_look = self._reach.contents()[0], _WATCHED_SAMPLES - 1
            for name in (*self._reach.generators, *self._reach.lines):
                self._window.give_way(f"fetching uses `{name}`, which can't be put back")
        if self._handed <= _WATCHED_SAMPLES:
            if _storages(batch) & _storages(self._last_batch):
                self._window.give_way("the samples share their memory")
            self._last_batch = batch
        return batch

    def _drop_stale(self) -> None:
        if not (self._ready or self._is_watching):
            return
        name = self._reach.changed()
        if not name and self._handed >= self._next_look:
            now, self._next_look = self._reach.contents()[0], self._handed * _THOROUGH_FACTOR
            name = next((each for each in now if now[each] != self._contents.get(each)), None)
        if name:
            self._ready.clear()
            self._window.give_way(f"the loop changes `{name}`, which fetching reads")

    @property
    def _is_watching(self) -> bool:
        return bool(self._handed and not self._window.obstacle)

    def _fetch_now(self) -> Any:
        if not self._indices:
            self._indices.append(self._next_index())
        draws = _Draws() if self._is_watching else None
        try:
            batch = self._fetch(self._indices[0])
        except BaseException:
            self._indices.popleft()  # a loop that catches the error goes on with the next
            raise
        if draws:
            self._has_drawn(draws)
        return batch

    def _fetch_early(self, count: int) -> None:
        if self._handed < _WATCHED_SAMPLES or len(self._indices) > 1:
            return
        draws = _Draws()
        while len(self._ready) < count and not self._window.obstacle:
            try:
                self._indices.append(self._next_index())
                sample = Sample(self._fetch(self._indices[-1]))
            except Exception:  # it comes again in its turn
                draws.undo()
                return
            if self._has_drawn(draws):
                draws.undo()
            else:
                self._ready.append(sample)

    def _has_drawn(self, draws: "_Draws") -> bool:
        """After a fetch. Gives way if that drew a random number or changed anything."""
        if has_drawn := not draws.are_current():
            self._window.give_way("fetching a sample draws random numbers")
        elif name := self._reach.changed(by_fetching=True):
            self._window.give_way(f"`{name}` changes as samples are fetched")
        self._reach.accept()
        return has_drawn

    def _fetch(self, index: Any) -> Any:
        batch = self._dataset_fetcher.fetch(index)
        return pin_memory(batch) if self._pin_memory else batch


class _Draws:
    """The global random generators as they are now."""

    def __init__(self) -> None:
        self._torch, self._python = torch.get_rng_state(), random.getstate()
        self._numpy: Any = np.random.get_state()

    def are_current(self) -> bool:
        now = _Draws()
        is_same = self._python == now._python and self._torch.equal(now._torch)
        return is_same and all(map(np.array_equal, self._numpy, now._numpy))

    def undo(self) -> None:
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def _storages(batch: Any) -> set[int]:
    tensors = (each for each in tensors_in(batch) if has_plain_memory(each) and each.numel())
    return {each.untyped_storage().data_ptr() for each in tensors}
