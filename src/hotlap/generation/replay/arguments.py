"""A decode step's arguments as a flat list, and all else about them as a key."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from hotlap.generation.caches import cache_in, halves_of
from hotlap.graphs.blame import Blocked
from hotlap.graphs.python_state import PLAIN_VALUES
from hotlap.pytorch.tensors import map_tensors


class Arguments:
    """The inputs are the tensors, and then what changes in the cache's layers."""

    def __init__(self, kwargs: dict[str, Any]) -> None:
        self.kwargs, self.cache = kwargs, cache_in(kwargs)
        self.inputs: list[Any] = []
        self._slots: list[tuple[dict[str, Any], str]] = []
        given = self._outline({name: v for name, v in kwargs.items() if v is not self.cache})
        self.device = self.inputs[0].device
        has_one_row = self.inputs[0].shape[:1] == (1,)  # other products suit it
        self.key: Hashable = (given, has_one_row, *self._outline_cache(), torch.get_default_dtype())

    def state(self) -> list[Any]:
        """What is in the cache now."""
        return [owner[name] for owner, name in self._slots]

    def store(self, state: Sequence[Any]) -> None:
        for (owner, name), value in zip(self._slots, state, strict=True):
            owner[name] = value

    def copied(self, change: Callable[[Any], Any]) -> "Arguments":
        """With a cache of its own, and each input changed, in order."""
        # The copy shares the tensors, which a plain cache replaces and never writes into.
        tensors = {id(each): each for each in self.state()}
        cache = copy.deepcopy(self.cache, tensors)
        twin = Arguments({k: cache if v is self.cache else v for k, v in self.kwargs.items()})
        twin.kwargs = {name: map_tensors(change, each) for name, each in twin.kwargs.items()}
        twin.store([change(each) for each in twin.state()])
        return twin

    def _outline(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            self.inputs.append(value)
            return type(value), value.dtype, value.device, value.ndim
        if isinstance(value, PLAIN_VALUES):
            return type(value), value
        if isinstance(value, Mapping):
            return type(value), *((name, self._outline(each)) for name, each in value.items())
        if isinstance(value, tuple | list):
            return type(value), *map(self._outline, value)
        raise Blocked(f"the step is given a {type(value).__name__}")

    def _outline_cache(self) -> Iterator[object]:
        yield tuple(getattr(self.cache, "is_updated", {}).items())
        for half in halves_of(self.cache):
            for layer in half.layers:
                yield type(layer)
                for name, value in (owner := vars(layer)).items():
                    if isinstance(value, torch.Tensor) or type(value) is int:
                        self.inputs.append(value)
                        self._slots.append((owner, name))
                        yield name, getattr(value, "dtype", int)
                    else:
                        yield name, self._outline(value)
            yield None
