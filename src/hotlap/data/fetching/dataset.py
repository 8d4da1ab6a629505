"""The user's data set, fetched by its own code, with a cache or batching in force meanwhile."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from hotlap.data.fetching import pending, tensors
from hotlap.data.fetching.ahead import Ahead, Habit
from hotlap.data.fetching.decoding import open_image
from hotlap.data.fetching.patches import Patches, Place, patched
from hotlap.data.fetching.store import Store
from hotlap.data.fetching.tokenizing import Tokenizing
from hotlap.data.fetching.transforms import INDEXED, TRANSFORMED, Batching, Fetch
from hotlap.data.fetching.unfinished import Unfinished
from hotlap.data.fetching.unread import upright
from hotlap.data.sources import reconfigured


class Cache:
    def __init__(self, store: Store) -> None:
        self.store, self._tokenizing = store, Tokenizing(store)
        self._habits: defaultdict[bytes, Habit] = defaultdict(Habit)

    @contextmanager
    def serving(self, dataset: object, indices: Sequence[Any], others: Patches) -> Iterator[None]:
        shelf = _shelf(dataset)
        ahead = Ahead(dataset, indices, self._habits[shelf])
        own: dict[Place, Callable[..., Any]] = {
            (Image, "open"): partial(open_image, self.store, shelf, ahead),
            (ImageOps, "exif_transpose"): upright,
        }
        with closing(ahead), patched({**own, **self._tokenizing.patches(), **others}):
            yield


def _shelf(dataset: object) -> bytes:
    """Keeps apart the records of, say, training and validation. No result depends on it."""
    first = getattr(tensors.subsets_of(dataset)[1], "__dict__", {}).get("transform")
    while isinstance(stages := getattr(first, "transforms", None), list) and stages:
        first = stages[0]
    return f"{type(first).__name__} {getattr(first, 'size', '')}\0".encode()


@dataclass(frozen=True)
class Ways:
    cache: Cache | None = None
    batching: Batching | None = None
    # Where whole batches are made; None if the user's own collate function needs samples.
    device: torch.device | None = None


class _Collated(list[Any]):
    """A whole batch, where a list of samples was expected."""


class Fetched(Dataset[Any]):
    """Its attributes are those of the user's data set."""

    hotlap_source: Any
    hotlap_ways: Ways

    def __init__(self, source: Any, ways: Ways) -> None:
        vars(self).update(hotlap_source=source, hotlap_ways=ways)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "hotlap_")):
            raise AttributeError(name)
        return getattr(self.hotlap_source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.hotlap_source, name, value)

    def __len__(self) -> int:
        return len(self.hotlap_source)

    def __getitem__(self, index: Any) -> Any:
        source, cache = self.hotlap_source, self.hotlap_ways.cache
        with cache.serving(source, [index], {}) if cache else patched({}):
            return source[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        source, ways = self.hotlap_source, self.hotlap_ways
        cache, batching = ways.cache, ways.batching
        patches: Patches = {}
        made: list[pending.Pending] = []
        if batching:
            if ways.device and (columns := tensors.indexed(source, indices)):
                batching.tally.add(INDEXED, len(indices))
                return _Collated(columns)
            fetch = Fetch(batching)
            patches, made = fetch.patches(), fetch.made
        with cache.serving(source, indices, patches) if cache else patched(patches):
            at_once = getattr(source, "__getitems__", None)
            samples = at_once(indices) if at_once else [source[index] for index in indices]
        if batching:
            batching.tally.add(TRANSFORMED, sum(each.computed is None for each in made))
            if not ways.device:
                pending.settle(made)
        return samples


def own_dataset(dataset: Any) -> Any:
    return dataset.hotlap_source if isinstance(dataset, Fetched) else dataset


def as_given(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Without caching and batching."""
    collate_fn = default_collate if device_of(loader.dataset) else loader.collate_fn
    return reconfigured(loader, dataset=own_dataset(loader.dataset), collate_fn=collate_fn)


def device_of(dataset: Any) -> torch.device | None:
    return dataset.hotlap_ways.device if isinstance(dataset, Fetched) else None


def with_cache(loader: DataLoader[Any], cache: Cache) -> DataLoader[Any]:
    return _fetching(loader, cache=cache)


def with_batching(
    loader: DataLoader[Any], batching: Batching, device: torch.device
) -> DataLoader[Any]:
    if loader.collate_fn is not default_collate:
        return _fetching(loader, batching=batching)
    changed = _fetching(loader, batching=batching, device=device)
    return reconfigured(changed, collate_fn=partial(_collate, device, batching))


def _fetching(loader: DataLoader[Any], **ways: Any) -> DataLoader[Any]:
    dataset = loader.dataset
    if isinstance(dataset, Fetched):
        both = replace(dataset.hotlap_ways, **ways)
        return reconfigured(loader, dataset=Fetched(dataset.hotlap_source, both))
    start = partial(_start_worker, loader.worker_init_fn) if loader.num_workers else None
    return reconfigured(
        loader,
        dataset=Fetched(dataset, Ways(**ways)),
        worker_init_fn=start or loader.worker_init_fn,
    )


def _start_worker(users_start: Callable[[int], None] | None, worker_id: int) -> None:
    """The user's code expects its own data set from `get_worker_info()`."""
    info = get_worker_info()
    assert info
    object.__setattr__(info, "dataset", own_dataset(info.dataset))
    if users_start:
        users_start(worker_id)


def _collate(device: torch.device, batching: Batching, samples: Any) -> Any:
    if isinstance(samples, _Collated):
        return list(samples)

    def stack(column: Any, *, collate_fn_map: Any = None) -> Any:
        if drafts := pending.drafts_of(column):
            waits = batching.waits_for_gpu and get_worker_info() is None
            return Unfinished.holding(drafts) if waits else pending.batch_of(drafts, device)
        pending.settle([each for each in column if isinstance(each, pending.Pending)])
        return default_collate(column)

    return collate(samples, collate_fn_map={pending.Pending: stack, **default_collate_fn_map})
