"""The cache of what a data set would decode, resize or tokenize again in every epoch."""

import os
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from hotlap.basics.files import cache_folder
from hotlap.data.batched import BatchedImages
from hotlap.data.fetching.dataset import Cache, with_cache
from hotlap.data.fetching.shared import Tally
from hotlap.data.fetching.store import FOUND, KEPT, Store
from hotlap.data.fetching.trying import check_fetching
from hotlap.data.loaders.streams import has_indices
from hotlap.errors import BadInput
from hotlap.knobs.base import NO_EFFECT, Code, Context, Knob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving, waiting_for_data
from hotlap.knobs.situation import Situation
from hotlap.machine import limits
from hotlap.recipe import Value

_LIMIT = "HOTLAP_CACHE_MIB"
_SHARE_OF_FREE_MEMORY = 0.25
_WORTH_SAVING = 0.02
# Of the repeated work, over a job of ten epochs.
_SAVED = 0.9
_MIB = 2**20


class DataCache(Knob):
    name = "cache"
    summary = "Decode, resize and tokenize each sample once, and keep it for later epochs"
    choices = ("off", "on", "memory")
    order = 25  # after the pipeline, which has a cache of its own for hotlap's images
    fills_cache = True
    why_no_opportunity = "the step hardly waits for images to be decoded or texts to be tokenized"

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._cache: Cache | None = None
        self._first: DataLoader[Any] | None = None

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if os.name != "posix":
            return "cache needs Linux or macOS"
        return None if situation.has_loader else "cache needs a DataLoader or a Dataset"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        part, waiting = situation.savings.cache, waiting_for_data(situation)
        share = part * waiting.share
        repeated = Bottleneck(
            "repeated-loading",
            "Every epoch decodes or tokenizes the same samples again. Keep them after the first.",
            f"that is {part:.0%} of loading, and {share:.0%} of the step",
            share,
            within=waiting.code,
        )
        return [relieving({cls.name: "on"}, repeated, _SAVED)] if share > _WORTH_SAVING else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        advice = (
            f"# For cache={value} by hand, decode, resize or tokenize each sample once,",
            "# before the first epoch, and leave only the random transforms in __getitem__.",
        )
        return Code(process=advice)

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not (isinstance(loader, DataLoader) and has_indices(loader)):
            return loader
        if isinstance(loader.dataset, BatchedImages):
            return loader
        if self._cache is None:
            tally = Tally(lambda message: self.context.on_fall_back(self.name, message))
            folder = cache_folder() if self.value == "on" else None
            self._cache, self._first = Cache(Store(_memory_limit(), folder, tally)), loader
        return with_cache(loader, self._cache)

    def check(self) -> str:
        return "" if self._first is None else check_fetching(self._first, caches=True)

    def cached_share(self, growth: float, samples: float) -> float:
        """A trial seldom reads from the disk, so what would go there counts for half."""
        if self._cache is None or not (needed := sum(self._cache.store.sizes) * growth):
            return 1.0
        if (store := self._cache.store).is_full:  # its size has stopped growing with the samples
            needed = max(needed, sum(store.sizes) * samples / max(store.tally[KEPT], 1))
        memory, disk = store.room
        return (min(needed, memory) + min(needed, memory + disk)) / 2 / needed

    def read_back(self) -> str:
        if self._cache is None or not self._cache.store.tally[KEPT]:
            return f"{NO_EFFECT}no data set decoded an image with PIL or called a tokenizer"
        store = self._cache.store
        memory, disk = (size / _MIB for size in store.sizes)
        effect = f"{store.tally[KEPT]:,} kept in {memory:,.1f} MiB of memory"
        effect += f" and {disk:,.1f} MiB on disk" * bool(disk)
        effect += f", {store.tally[FOUND]:,} used again" + "; it is full" * store.is_full
        return effect + (f"; it {store.tally.problem}" if store.tally.problem else "")


def _memory_limit() -> int:
    if text := os.environ.get(_LIMIT):
        try:
            if (limit := int(float(text) * _MIB)) >= 0:
                return limit
        except (ValueError, OverflowError):
            pass
        raise BadInput(f"{_LIMIT} takes a number of MiB, not {text!r}")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # each has a cache of its own
    return int(_SHARE_OF_FREE_MEMORY * limits.free_memory() / ranks)
