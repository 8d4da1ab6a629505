"""Something that is made from a model's weights, and made again when they change."""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from torch import nn

from hotlap.engines.model_state import ModelState
from hotlap.generation import hooks
from hotlap.pytorch.calls import Forward

T = TypeVar("T")

# After this many changes, a model must stay as it is for as long as making the form took.
_PROMPT_CHANGES = 2
# Reading weights that NumPy may share is worth it before a generation of about this length.
_GENERATION_SECONDS = 1.0


class Watched(Generic[T]):
    """Ask for an `obstacle` as a generation begins. Without one, `form` is of today's weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state: ModelState | None = None
        self._made: list[T] = []
        self._changes, self._making_seconds, self._changed_at = -1, 0.0, 0.0

    def obstacle(self) -> str:
        state = self._state
        if not (state and state.holds()) or state.weights.change():
            self._state, self._made = ModelState(self._model, weights=True), []
            self._changes, self._changed_at = self._changes + 1, time.monotonic()
        assert self._state
        if not self._state.is_watchable:
            return "a weight is of a special kind, such as sparse or sharded"
        if self._state.has_hooks():
            return "it has hooks"
        is_fresh = time.monotonic() - self._changed_at < self._making_seconds
        if not self._made and self._changes > _PROMPT_CHANGES and is_fresh:
            return "its weights or attributes keep changing"
        return self._state.weights.obstacle(_GENERATION_SECONDS)

    def form(self, make: Callable[[ModelState], T]) -> T:
        assert self._state
        if not self._made:
            began = time.monotonic()
            self._state.watch_all_weights()
            self._made = [make(self._state)]
            self._making_seconds = time.monotonic() - began
        return self._made[0]


class PerModel(Generic[T]):
    """Something for each generator. The model owns it, so that the two are freed together."""

    def __init__(self, make: Callable[[nn.Module], T]) -> None:
        self._make = make
        self._by_id: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def held_by(self, forward: Forward, model: nn.Module) -> Forward:
        """For a knob's `around_forward`."""
        found = {id(each): self._make(each) for each in hooks.generators_in(model).values()}
        if not found:
            return forward
        self._by_id.update(found)
        call = partial(forward)
        vars(call)["watched"] = found, forward
        return call

    def of(self, model: nn.Module) -> T | None:
        return self._by_id.get(id(model))


class WatchedModels(PerModel[Watched[T]]):
    def __init__(self) -> None:
        super().__init__(Watched)
