"""The tensors of one call's frozen part: giving them their values, and keeping those values."""

import weakref
from dataclasses import dataclass, field

import torch

from hotlap.frozen.graph import Node, evaluate
from hotlap.frozen.layout import elements
from hotlap.frozen.plans import Plan
from hotlap.frozen.store import Store
from hotlap.frozen.weights import Weights

# A large result that was cheap to compute takes as long to fetch, and fills the memory.
_LARGE_BYTES, _LEAST_WORK_FOR_EACH_BYTE = 2**16, 100


@dataclass
class Memory:
    """What lasts from one call of a model to the next."""

    store: Store
    weights: Weights = field(default_factory=Weights)
    plans: dict[object, Plan | None] = field(default_factory=dict)


@dataclass
class Slot:
    """What a storage holds, or would hold if it had been computed."""

    node: Node
    result: int
    dtype: torch.dtype
    period: int
    is_filled: bool
    is_kept: bool = False


class Values:
    def __init__(self, store: Store, count: int) -> None:
        self._store, self._count = store, count
        # Weak, so that a tensor which the model has dropped is never computed.
        self.slots: weakref.WeakKeyDictionary[torch.UntypedStorage, Slot]
        self.slots = weakref.WeakKeyDictionary()
        # The results that were taken from the store, and those that were computed instead.
        self.hits = self.misses = 0
        # Skipped products were run after all. To skip more would only repeat them.
        self.has_evaluated = False

    def hand_over(self, storage: torch.UntypedStorage) -> None:
        """The frozen part ends here: something else is about to read this."""
        slot = self.slots.get(storage)
        if slot is None or slot.is_kept:
            return
        slot.is_kept = True
        if not self._is_worth_keeping(slot, storage):
            self.fill(storage)
            return
        keys = slot.node.sample_keys()
        own = elements(storage, slot.dtype).view(-1, self._count, slot.period)
        if not slot.is_filled and (found := self._store.get(keys)) is not None:
            own.copy_(found)
            slot.is_filled = True
            self.hits += 1
            return
        self.fill(storage)
        self.misses += 1
        if self._store.put(keys, own):
            for source in slot.node.sources:
                self._store.inputs.update(source.digests)

    def fill(self, storage: torch.UntypedStorage) -> None:
        """By running the operators after all, and then for every tensor that is still in use."""
        if (slot := self.slots.get(storage)) is None or slot.is_filled:
            return
        empty = [(each, slot) for each, slot in self.slots.items() if not slot.is_filled]
        values = evaluate(slot.node for _, slot in empty)
        for each, slot in empty:
            elements(each, slot.dtype).copy_(values[slot.node][slot.result])
            slot.is_filled = True
        self.has_evaluated |= any(slot.node.work for _, slot in empty)

    def _is_worth_keeping(self, slot: Slot, storage: torch.UntypedStorage) -> bool:
        size = storage.nbytes() // self._count
        least = _LEAST_WORK_FOR_EACH_BYTE * size if size > _LARGE_BYTES else 1
        return bool(slot.period) and slot.node.work >= least

    def release(self) -> None:
        """Make ordinary tensors of all that are still in use."""
        for storage in list(self.slots):
            self.hand_over(storage)
        self.slots.clear()
