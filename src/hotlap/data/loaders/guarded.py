"""A DataLoader whose workers give what the main process would have, or give way to it."""

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from hotlap.data.loaders import generators, open_files
from hotlap.data.loaders.mentions import is_library
from hotlap.data.loaders.reach import Reach
from hotlap.data.sources import reconfigured
from hotlap.machine.flags import seed_everything

# Of the job's time, what looking through large arrays and lists for changes may take.
_THOROUGH_SHARE = 0.005


@dataclass
class Care:
    """What the workers of one data set need, and how they have fared."""

    # The user's loader has no workers, so these stand in for the main process.
    replaces_main: bool
    # The user's own workers last, and so have never seen a change to the data set.
    were_persistent: bool
    # The private generators that fetching draws from.
    drawn: frozenset[str]
    on_giving_way: Callable[[str], None]
    gave_way: bool = False


def guarded(loader: DataLoader[Any], care: Care, **settings: Any) -> DataLoader[Any]:
    changed = reconfigured(loader, **settings, _care=care)
    if not isinstance(changed, _Guarded):
        plain: type = type(loader)
        changed.__class__ = _guarded_class(plain)
    if care.replaces_main and sys.platform == "linux":
        changed.multiprocessing_context = "fork"  # a spawned worker has other globals
    return changed


def is_watched(loader: DataLoader[Any]) -> bool:
    """Whether its workers give way when something that they use changes."""
    return isinstance(loader, _Guarded) and loader._care.replaces_main


@cache
def _guarded_class(kind: type) -> type:
    return type(kind.__name__, (_Guarded, kind), {})


class _Guarded(DataLoader[Any]):
    _care: Care

    def __iter__(self) -> Any:
        if isinstance(self._iterator, _GuardedIterator) and not self._care.were_persistent:
            if self._iterator.is_stale():
                self._iterator = None
            else:  # as a new iterator would, so that the shuffle is the one it would have been
                torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        return super().__iter__()

    def _get_iterator(self) -> Any:
        if self._care.gave_way:
            vars(self).update(vars(reconfigured(self, num_workers=0)))
        if not self.num_workers:
            return super()._get_iterator()
        return _GuardedIterator(self, self._care)


@dataclass(frozen=True)
class _Changed:
    """In place of a batch whose fetching changed something in the worker."""

    name: str


@dataclass
class _InWorker:
    """The loader's `worker_init_fn` is its `start`, and its `collate_fn` is its `collate`."""

    users_start: Callable[[int], None] | None
    users_collate: Callable[[Any], Any]
    files: Mapping[int, open_files.OpenFile]
    # Of the generators that are drawn from; None where the user's own seeding stands.
    seeds: Mapping[str, int] | None
    reach: Reach | None = None

    def start(self, worker_id: int) -> None:
        open_files.reopen(self.files)
        info = get_worker_info()
        assert info
        if self.users_start:
            self.users_start(worker_id)
        if self.seeds is None:
            return
        if self.users_start and not isinstance(info.dataset, IterableDataset):
            seed_everything(info.seed)  # it never ran before, and may fix the seeds
        for name, generator in self._reach().generators.items():
            own = [self.seeds[name]] if name in self.seeds else None
            entropy = own or [generators.draw_seed(generator), info.seed]
            generators.reseed(generator, [*entropy, worker_id])

    def collate(self, samples: Any) -> Any:
        batch = self.users_collate(samples)
        if self.reach is None:  # only now, since it may set things up on first use
            self.reach = self._reach()
        elif name := self.reach.changed(by_fetching=True):
            return _Changed(name)
        return batch

    def _reach(self) -> Reach:
        info = get_worker_info()
        assert info
        return Reach({"dataset": info.dataset, "collate_fn": self.users_collate})


class _GuardedIterator(_MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], care: Care) -> None:
        self._care, self._users_collate = care, loader.collate_fn
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._reach = reach = Reach.of(loader)
        self._fetcher: Any = None
        self._shutdown = True  # until there are workers, should starting them fail
        drawn = {name: each for name, each in reach.generators.items() if name in care.drawn}
        # Drawing moves them on, so each epoch has other seeds unless the user sets them back.
        seeds = {name: generators.draw_seed(each) for name, each in drawn.items()}
        hooks = _InWorker(
            loader.worker_init_fn,
            loader.collate_fn,
            open_files.readable_files(),
            seeds if care.replaces_main else None,
        )
        settings: dict[str, Any] = {"worker_init_fn": hooks.start}
        # A stream can't be taken over in the middle, so its batch must not be lost.
        if care.replaces_main and not self._is_stream:
            settings |= {"collate_fn": hooks.collate, "in_order": True}
        self._contents, self._sees_all = self._read_contents()
        self._states = self._generator_states()
        super().__init__(reconfigured(loader, **settings))
        # Collected along with it, the queues would close before they told the workers to end.
        weakref.finalize(self, id, self._index_queues)

    def is_stale(self) -> bool:
        """Whether workers that were started earlier may lack something that has been set since."""
        if self._care.gave_way or not self._sees_all or self._generator_states() != self._states:
            return True
        return bool(self._reach.changed() or self._changed_contents())

    def _generator_states(self) -> list[bytes]:
        return [generators.state_of(each) for each in self._reach.generators.values()]

    def _read_contents(self) -> tuple[dict[str, int], bool]:
        began = time.monotonic()
        found = self._reach.contents()
        self._next_look = began + (time.monotonic() - began) / _THOROUGH_SHARE
        return found

    def _changed_contents(self) -> str | None:
        now = self._read_contents()[0]
        return next((name for name in now if now[name] != self._contents.get(name)), None)

    def _change(self) -> str | None:
        if name := self._reach.changed() or self._samplers.changed():
            return f"`{name}` changed within an epoch, which workers don't see"
        if time.monotonic() >= self._next_look and (name := self._changed_contents()):
            return f"`{name}` changed within an epoch, and the last batches may have missed that"
        return None

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._asked: deque[Any] = deque()
        super()._reset(loader, first_iter)
        samplers = (loader.sampler, loader.batch_sampler)
        own = [each for each in samplers if not is_library(type(each).__module__)]
        self._samplers = Reach({"sampler": own[-1]} if own else {})

    def _next_index(self) -> Any:
        index = super()._next_index()
        if not self._is_stream and self._care.replaces_main:
            self._asked.append(index)
        return index

    def _next_data(self) -> Any:
        if self._fetcher:
            return self._fetch_here()
        watches = self._care.replaces_main and not self._care.gave_way
        has_more = self._asked or self._is_stream
        if watches and has_more and (change := self._change()):
            return self._give_way(change)
        try:
            batch = super()._next_data()
        finally:
            index = self._asked.popleft() if self._asked else None
        self._samplers.accept()  # what it does to itself is no matter
        if isinstance(batch, _Changed):
            self._asked.appendleft(index)
            return self._give_way(f"`{batch.name}` changes as samples are fetched")
        return batch

    def _give_way(self, reason: str) -> Any:
        self._care.gave_way = True
        if self._is_stream:
            self._care.on_giving_way(f"{reason}, so the rest of this epoch misses the change")
            return super()._next_data()
        self._care.on_giving_way(reason)
        self._shutdown_workers()
        self._fetcher = _DatasetKind.create_fetcher(
            self._dataset_kind,
            self._dataset,
            self._auto_collation,
            self._users_collate,
            self._drop_last,
        )
        return self._fetch_here()

    def _fetch_here(self) -> Any:
        """First what the workers were asked for, and then the rest of the epoch."""
        index = self._asked.popleft() if self._asked else super()._next_index()
        batch = self._fetcher.fetch(index)
        return pin_memory(batch) if self._pin_memory else batch
