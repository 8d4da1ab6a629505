"""Fetching a few samples both ways in a throwaway process: is it faster, and is it the same?"""

import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate

from hotlap.data.fetching import tensors
from hotlap.data.fetching.dataset import Cache, as_given, with_batching, with_cache
from hotlap.data.fetching.drafts import CPU
from hotlap.data.fetching.shared import Tally
from hotlap.data.fetching.store import FOUND, KEPT, Store
from hotlap.data.fetching.transforms import INDEXED, TRANSFORMED, Batching
from hotlap.data.loaders.apart import apart
from hotlap.data.loaders.probing import rehearsal
from hotlap.data.loaders.rows import digest_of
from hotlap.data.loaders.streams import has_indices
from hotlap.errors import HotlapError, Rejected

_MEMORY = 2**28
_SAMPLES, _FEWEST_SAMPLES = 32, 2
_PASS_SECONDS = 0.1
_MOST_SECONDS = 10
_INDEXING_SAVES = 0.9


class Savings(NamedTuple):
    """Parts of the time that loading takes in a later epoch."""

    cache: float = 0.0
    batching: float = 0.0


def savings_of(loader: Any) -> Savings:
    if not has_indices(loader):
        return Savings()
    if tensors.holds_tensors(loader.dataset):
        return Savings(batching=_INDEXING_SAVES * (loader.collate_fn is default_collate))
    try:
        return apart(_time, loader)
    except HotlapError:
        return Savings()


def check_fetching(loader: DataLoader[Any], caches: bool) -> str:
    """Of the cache, or else of batching. Raises Rejected if a sample or a draw is another."""
    return apart(_compare, as_given(loader), caches)


def _ways(loader: DataLoader[Any]) -> tuple[Any, Any, Any, Tally, Tally]:
    store, batching = Store(_MEMORY, None, Tally()), Batching(Tally())
    batched = with_batching(loader, batching, CPU) if loader._auto_collation else loader
    cache = Cache(store)
    return (
        with_cache(loader, cache),
        batched,
        with_cache(batched, cache),
        store.tally,
        batching.tally,
    )


def _rehearsed(loader: DataLoader[Any]) -> tuple[Callable[[Any, int], Any], int] | None:
    """A function that fetches as many samples as there is time for, and their number."""
    if (found := rehearsal(loader)) is None:
        return None
    indices, fetch = found
    fetch(loader, indices[:1], 0)
    began = time.perf_counter()
    fetch(loader, indices[:2], 0)
    count = int(2 * _PASS_SECONDS / (time.perf_counter() - began))
    indices = indices[: min(max(count, _FEWEST_SAMPLES), _SAMPLES)]
    return lambda source, seed: fetch(source, indices, seed), len(indices)


def _time(loader: DataLoader[Any]) -> Savings:
    if hasattr(signal, "alarm"):  # a guess isn't worth a long wait
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MOST_SECONDS)
    if (found := _rehearsed(loader)) is None:
        return Savings()
    fetch = found[0]
    cached, _, both, kept, made = _ways(loader)

    def seconds(source: Any) -> float:
        times = []
        for seed in (1, 2):
            began = time.thread_time()
            fetch(source, seed)
            times.append(time.thread_time() - began)
        return max(min(times), 1e-9)

    fetch(both, 0)
    caches, batches = bool(kept[KEPT]), bool(made[TRANSFORMED]) and not made.problem
    if not (caches or batches):
        return Savings()
    plain = seconds(loader)
    left = seconds(cached) if caches else plain
    after = max(0.0, left - seconds(both)) if batches else 0.0
    return Savings(max(0.0, 1 - left / plain), min(1.0, after / plain))


def _compare(loader: DataLoader[Any], caches: bool) -> str:
    if (found := _rehearsed(loader)) is None:
        return ""
    fetch, count = found
    cached, batched, _, kept, made = _ways(loader)

    def outcome(source: Any, seed: int) -> bytes:
        return digest_of([fetch(source, seed), torch.get_rng_state()])

    for epoch in range(3):
        expected, ours = outcome(loader, epoch), outcome(cached if caches else batched, epoch)
        if made.problem:
            raise Rejected(f"it {made.problem}")
        if ours != expected:
            if outcome(loader, epoch) != expected:
                return ""  # no seed repeats it, so only the stream as a whole can be compared
            how = "cached" if caches else "batched"
            raise Rejected(f"{how} samples differ from the data set's own, with the same seed")
    if not (kept[FOUND] if caches else made[TRANSFORMED] or made[INDEXED]):
        return ""
    how = "from the cache" if caches else "in a batch"
    subject = "1 sample is" if count == 1 else f"{count} samples are"
    return f"{subject} identical {how}, with the same random draws"
