"""Whether a data set gives the same samples from other processes, found by fetching a few."""

import inspect
import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    _DatasetKind,
)
from torch.utils.data._utils import worker

from hotlap.data.loaders import generators, open_files
from hotlap.data.loaders.apart import apart
from hotlap.data.loaders.mentions import mentions
from hotlap.data.loaders.reach import Reach
from hotlap.data.loaders.rows import digest_of
from hotlap.data.loaders.streams import takes_any_size
from hotlap.errors import Rejected, first_few
from hotlap.machine.flags import seed_everything

_GROUPS = 8
_GROUP_SIZE = 2
_PHASE_SECONDS = 0.1
# A second fetch that is this much faster in a fresh process, twice, came from a cache.
_CACHED_RATIO = 10
_WORTH_CACHING_SECONDS = 2e-4
_MOST_CLONED_BYTES = 2**28


@dataclass(frozen=True)
class Habits:
    # The private generators that fetching draws from.
    drawn: frozenset[str]
    # Whether workers that last would give other samples than fresh ones.
    needs_fresh_workers: bool


@dataclass(frozen=True)
class _Seen:
    """What one fresh process showed. Each digest is of samples fetched under the same seeds."""

    first: list[bytes]
    again: list[bytes]
    # Of the very first samples, which were fetched under another seed in each process.
    revisited: bytes
    changed: str | None
    drawn: frozenset[str]
    suspects: list[str]
    speeds_up: bool


def examine(loader: DataLoader[Any], reach: Reach, workers: int) -> Habits:
    """Raises Rejected, naming the cause, if the loader can't have that many workers instead."""
    _refuse_by_kind(loader, reach)
    one, other = (apart(_fetch_a_few, loader, workers, seed) for seed in (1, 2))
    stays_in_workers = loader.num_workers and workers and not loader.persistent_workers
    if one.changed and not stays_in_workers:
        raise Rejected(
            f"`{one.changed}` changes as samples are fetched, like a cache or a counter, and each "
            "process would fill a copy of its own" + ("" if workers else ", or none would")
        )
    repeats = _agree(one.first, one.again)
    if not repeats and _agree(one.first, other.first):
        cause = first_few([f"`{name}`" for name in one.suspects]) or "state that hotlap can't see"
        raise Rejected(
            f"its samples depend on those fetched before, through {cause}, and each worker has a "
            "copy of its own"
        )
    is_alike = one.revisited == other.revisited and _agree(one.first, other.first)
    if repeats and not is_alike and not stays_in_workers:
        raise Rejected("it keeps what it draws at random, so each worker would keep other values")
    if one.speeds_up and other.speeds_up and not stays_in_workers:
        raise Rejected(
            "fetching a sample again is far faster, so it fills a cache, and each worker would "
            "fill a copy of its own"
        )
    if isinstance(loader.dataset, IterableDataset) and one.drawn and workers > 1:
        raise Rejected(
            f"the IterableDataset draws from `{min(one.drawn)}`. Its workers would need the same "
            "seed to share it out, and other seeds not to repeat each other"
        )
    has_set_up = bool(loader.num_workers and loader.worker_init_fn)
    return Habits(one.drawn, bool(one.changed) or has_set_up)


def _refuse_by_kind(loader: DataLoader[Any], reach: Reach) -> None:
    """Even a probe would disturb these, or could not see what they do."""
    for name, found in reach.lines.items():
        kind = type(found)
        raise Rejected(
            f"`{name}` is a {kind.__module__}.{kind.__name__}, which processes can't share. "
            "Make it on first use, so that each worker has its own"
        )
    for name, file in _real_files(reach):
        if file.writable():
            raise Rejected(f"`{name}` is open for writing, and workers would write over each other")
    for name, array in reach.arrays.items():
        if isinstance(array, torch.Tensor) and not array.is_cpu:
            raise Rejected(f"`{name}` is on {array.device}, which a forked worker can't use")
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        # The probe sees only the start of an epoch, and a counter may be at its end.
        for code in reach.code:
            if code.co_flags & inspect.CO_GENERATOR and code.co_name == "__iter__":
                for name in mentions(code).assigned_attributes:
                    if isinstance(getattr(dataset, name, None), int | float):
                        raise Rejected(f"`dataset.{name}` is set by __iter__, in a worker's copy")
    if loader.persistent_workers and hasattr(dataset, "set_epoch"):
        raise Rejected("its own persistent workers never see `dataset.set_epoch`")


def _real_files(reach: Reach) -> Iterator[tuple[str, Any]]:
    for name, file in reach.files.items():
        descriptor = 0
        with suppress(OSError, ValueError, AttributeError):  # it is in memory, or closed
            descriptor = file.fileno()
        if descriptor > open_files.LAST_STANDARD_STREAM:
            yield name, file


def _agree(ours: list[bytes], theirs: list[bytes]) -> bool:
    return all(a == b for a, b in zip(ours, theirs, strict=False))


def _fetch_a_few(loader: DataLoader[Any], workers: int, seed: int) -> _Seen:
    """In a throwaway process, as the first worker of an epoch would."""
    open_files.cut_connections()
    reach = Reach.of(loader)
    reopened = open_files.reopen(open_files.readable_files())
    for name, file in _real_files(reach):
        if file.fileno() not in reopened:
            raise Rejected(f"`{name}` can't be opened again, so workers would share its position")
    _unshare_memory(reach)
    warming, measured = _index_groups(loader)
    if loader.worker_init_fn and (workers or loader.num_workers):
        _become_worker(loader, workers or loader.num_workers, seed)
        loader.worker_init_fn(0)
        if not workers and (part := reach.changed()):
            raise Rejected(f"worker_init_fn sets `{part}`, and without workers it never runs")
    drawn: set[str] = set()

    def fetch(groups: list[Any], seed: int) -> tuple[list[bytes], float]:
        _become_worker(loader, workers, seed)
        # Where the loader has workers already, its generators get only the user's own seeding.
        for generator in () if loader.num_workers else reach.generators.values():
            generators.reseed(generator, [seed])
        before = {name: generators.state_of(each) for name, each in reach.generators.items()}
        found = _fetch(loader, groups)
        drawn.update(n for n in before if generators.state_of(reach.generators[n]) != before[n])
        return found

    fetch(warming, seed)  # what it sets up on first use, each worker can set up as well
    settled = Reach.of(loader)
    contents = settled.contents()[0]
    first, seconds = fetch(measured, 0)
    now = settled.contents()[0]
    changed = settled.changed(by_fetching=True) or next(
        (name for name in contents if contents[name] != now.get(name)), None
    )
    again, seconds_again = fetch(measured[: len(first)], 0)
    unseeded = settled.generators.keys() - (() if loader.num_workers else reach.generators.keys())
    return _Seen(
        first,
        again,
        revisited=b"".join(fetch(warming[:1], 0)[0]),
        changed=changed,
        drawn=frozenset(drawn),
        suspects=[changed] if changed else sorted(unseeded) or list(settled.files),
        speeds_up=seconds > max(_CACHED_RATIO * seconds_again, _WORTH_CACHING_SECONDS),
    )


def rehearsal(
    loader: DataLoader[Any],
) -> tuple[list[Any], Callable[[DataLoader[Any], list[Any], int], Any]] | None:
    """In a throwaway process: some indices, and a way to fetch them under a seed.

    That takes a loader like this one. None where fetching here would disturb the job's own.
    """
    open_files.cut_connections()
    reach = Reach.of(loader)
    try:
        _refuse_by_kind(loader, reach)
    except Rejected:
        return None
    _unshare_memory(reach)
    groups = [group for part in _index_groups(loader) for group in part]
    if loader.worker_init_fn and loader.num_workers:
        _become_worker(loader, loader.num_workers, 0)
        loader.worker_init_fn(0)

    def fetch(source: DataLoader[Any], indices: list[Any], seed: int) -> Any:
        seed_everything(seed)
        for generator in reach.generators.values():
            generators.reseed(generator, [seed])
        batched = source._auto_collation
        # The user's own collate function may count on whole batches.
        collate = source.collate_fn if not batched or takes_any_size(loader) else list
        fetcher = _DatasetKind.create_fetcher(
            source._dataset_kind, source.dataset, batched, collate, False
        )
        return fetcher.fetch(indices) if batched else [fetcher.fetch(each) for each in indices]

    if not loader._auto_collation:
        return groups, fetch
    return [index for group in groups for index in group], fetch


def _become_worker(loader: DataLoader[Any], workers: int, seed: int) -> None:
    """Or the main process, if there are to be no workers."""
    seed_everything(seed)
    info = worker.WorkerInfo(id=0, num_workers=workers, seed=seed, dataset=loader.dataset)
    worker._worker_info = info if workers else None


def _unshare_memory(reach: Reach) -> None:
    for holder in reach.shared_values.values():
        holder._obj = type(holder._obj).from_buffer_copy(holder._obj)
    for array in reach.arrays.values():
        is_shared = isinstance(array, torch.Tensor) and array.is_shared()
        if is_shared and array.nbytes <= _MOST_CLONED_BYTES:
            array.data = array.data.clone()


def _index_groups(loader: DataLoader[Any]) -> tuple[list[Any], list[Any]]:
    """What to ask a fetcher for: some to begin with, and then others."""
    needs_whole = not takes_any_size(loader)
    batcher = loader.batch_sampler
    size = (loader.batch_size or 1) if needs_whole else _GROUP_SIZE
    if isinstance(loader.dataset, IterableDataset):
        groups: list[Any] = [[None] * size if batcher is not None else None] * _GROUPS
        return groups[: _GROUPS // 2], groups
    sampler = getattr(batcher, "sampler", None)
    if loader.batch_size and type(sampler) in (RandomSampler, SequentialSampler):
        everything = range(len(sampler.data_source))  # type: ignore[union-attr]
        indices = random.Random(0).sample(everything, min(len(everything), 2 * _GROUPS * size))
        groups = [indices[start : start + size] for start in range(0, len(indices), size)]
    else:
        seed_everything(0)
        groups = list(itertools.islice(loader._index_sampler, 2 * _GROUPS))
        if batcher is not None and not needs_whole:
            indices = [index for group in groups for index in group][: 2 * _GROUPS * size]
            groups = [indices[start : start + size] for start in range(0, len(indices), size)]
    if needs_whole and loader.drop_last:
        groups = [group for group in groups if len(group) == size]
    return groups[: len(groups) // 2], groups[len(groups) // 2 :]


def _fetch(loader: DataLoader[Any], groups: list[Any]) -> tuple[list[bytes], float]:
    """A digest of each group that there was time for, and the usual time that one took."""
    fetcher = _DatasetKind.create_fetcher(
        loader._dataset_kind,
        loader.dataset,
        loader._auto_collation,
        loader.collate_fn,
        loader.drop_last,
    )
    digests, times = list[bytes](), list[float]()
    with suppress(StopIteration):
        for group in groups:
            began = time.perf_counter()
            batch = fetcher.fetch(group)
            times.append(time.perf_counter() - began)
            digests.append(digest_of(batch))
            if sum(times) > _PHASE_SECONDS:
                break
    return digests, median(times or [0.0])
