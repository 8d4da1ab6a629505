"""A model's call with its frozen part cached, and the decision whether that is worth trying."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from hotlap.frozen.raw_access import reporting_raw_access
from hotlap.frozen.skipping import Skipping
from hotlap.frozen.store import LIMIT_VARIABLE, Store
from hotlap.frozen.values import Memory
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.tensors import tensors_in

# Watching raw access changes `torch.Tensor`, so one call at a time may do it.
_ONE_CALL = threading.Lock()
_FRUITLESS_CALLS, _RETRY_EVERY = 2, 500
_MOST_PLANS = 50_000
# Once the store is full, a model is judged over this many times the calls that filled it.
_PATIENCE, _FEWEST_CALLS, _LEAST_HIT_SHARE = 2, 20, 0.05


class CachedModel:
    def __init__(
        self, forward: Forward, model: nn.Module, store: Store, say: Callable[[str], None]
    ) -> None:
        self.forward, self.model, self._say = forward, model, say
        self._memory = Memory(store)
        # Calls that were served from the store, and those whose frozen part was computed.
        self.hits = self.misses = 0
        self.has_given_up = False
        self._modules = list(model.modules())
        self._trainable: list[bool] = []
        self._fruitless: Counter[object] = Counter()
        self._when_full: tuple[int, int] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = next((t for t in tensors_in((args, kwargs)) if t.ndim and not t.is_nested), None)
        count = 0 if first is None else len(first)
        if count < 2 or self.has_given_up or _is_transformed() or not _ONE_CALL.acquire(False):
            return self.forward(*args, **kwargs)
        try:
            state = self._state()
            idle = self._fruitless[state]
            if idle >= _FRUITLESS_CALLS and idle % _RETRY_EVERY:
                self._fruitless[state] += 1
                return self.forward(*args, **kwargs)
            return self._cached(state, count, args, kwargs)
        finally:
            _ONE_CALL.release()

    def _cached(self, state: object, count: int, args: Any, kwargs: Any) -> Any:
        memory = self._memory
        with torch._C.DisableTorchFunction():
            change = memory.weights.refresh(self.model)
        if change and len(memory.store):
            self._say(f"drops what it has cached: {change}")
            memory.store.clear()
        if len(memory.plans) > _MOST_PLANS:
            memory.plans.clear()
        mode = Skipping(memory, list(tensors_in((args, kwargs))), count)
        try:
            with reporting_raw_access(mode.on_raw_access), mode:
                return self.forward(*args, **kwargs)
        finally:
            mode.finish()
            hits, misses = mode.values.hits, mode.values.misses
            self._fruitless[state] = 0 if hits or misses else self._fruitless[state] + 1
            self.hits += bool(hits and not misses)
            self.misses += bool(misses)
            self._judge()

    def _state(self) -> object:
        """What usually decides whether there is a frozen part. It has no bearing on results."""
        trainable = [
            weight.requires_grad
            for module in self._modules
            for weight in module._parameters.values()
            if weight is not None
        ]
        if trainable != self._trainable:
            self._trainable = trainable
            self._memory.weights.forget_learning()
        modes = [module.training for module in self._modules]
        return torch.is_grad_enabled(), bytes(modes), bytes(trainable)

    def _judge(self) -> None:
        store, calls = self._memory.store, self.hits + self.misses
        if not store.is_full:
            self._when_full = None
            return
        hits_then, calls_then = self._when_full = self._when_full or (self.hits, calls)
        since = calls - calls_then
        is_useless = self.hits - hits_then < _LEAST_HIT_SHARE * since
        if since >= max(_PATIENCE * calls_then, _FEWEST_CALLS) and is_useless:
            self.has_given_up = True
            self._memory = Memory(store)
            store.clear()
            self._say(
                f"stops: its {store.limit / 2**20:.0f} MiB are full, and few batches are all in "
                f"them. Either the inputs never repeat, or {LIMIT_VARIABLE} must be larger"
            )


def _is_transformed() -> bool:
    """Whoever traces, counts or transforms the model's operators must see them all."""
    return bool(
        torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
