"""The digests of a model's weights, which are read again only when they may have changed."""

import itertools
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import nn

from hotlap.frozen.digests import digest
from hotlap.frozen.layout import storage_of
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.weight_watch import WeightWatch

# A weight that changes this often is being trained by other means, as an average is.
_MOST_CHANGES = 3


@dataclass
class _Watched:
    name: str
    tensor: torch.Tensor
    watch: WeightWatch
    was_frozen: bool
    is_written: bool = False
    digests: dict[object, bytes] = field(default_factory=dict)

    def change(self, storage: torch.UntypedStorage) -> str:
        is_there = has_plain_memory(self.tensor) and storage_of(self.tensor) is storage
        is_changed = self.is_written or not is_there
        return f"`{self.name}` has changed" if is_changed else self.watch.change()


class Weights:
    """Only a short cut: a tensor that isn't watched is read at every call."""

    def __init__(self) -> None:
        # The memory of those that gradients flow to, or that keep changing.
        self.learning: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._watched: dict[torch.UntypedStorage, _Watched] = {}
        self._unwatched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._changes: Counter[str] = Counter()

    def digest(self, tensor: torch.Tensor) -> bytes:
        storage = storage_of(tensor)
        if (watched := self._watched.get(storage)) is None or watched.is_written:
            self._unwatched.add(storage)
            return digest(tensor)
        view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        if view not in watched.digests:
            watched.digests[view] = digest(tensor)
        return watched.digests[view]

    def written(self, storage: torch.UntypedStorage) -> None:
        if watched := self._watched.get(storage):
            watched.is_written = True

    def refresh(self, model: nn.Module) -> str:
        """Before each call. Says so if a frozen weight is no longer what it was."""
        change = ""
        for storage, each in list(self._watched.items()):
            if storage in self.learning:
                found = f"`{each.name}` is now trained"
            elif found := each.change(storage):
                self._changes[each.name] += 1
                if self._changes[each.name] >= _MOST_CHANGES:
                    self.learning.add(storage)
            else:
                continue
            del self._watched[storage]
            if each.was_frozen or storage not in self.learning:
                change = found
        if self._unwatched:
            self._watch_those_used(model)
        return change

    def forget_learning(self) -> None:
        self.learning.clear()

    def _watch_those_used(self, model: nn.Module) -> None:
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if not has_plain_memory(tensor):
                continue
            if storage_of(tensor) in self._unwatched and storage_of(tensor) not in self.learning:
                watch = WeightWatch({name: tensor})  # which may give it other memory
                if tensor.nbytes == storage_of(tensor).nbytes() and not watch.obstacle():
                    found = _Watched(name, tensor, watch, not tensor.requires_grad)
                    self._watched[storage_of(tensor)] = found
        self._unwatched.clear()
