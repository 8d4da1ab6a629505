"""Choosing for each decode step between a replay, learning, and the model's own code."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotlap.errors import one_line
from hotlap.generation.caches import cache_in, is_plain
from hotlap.generation.replay.arguments import Arguments
from hotlap.generation.replay.growing import settle
from hotlap.generation.replay.learning import Knowledge
from hotlap.generation.replay.products import Products
from hotlap.generation.wrapping import wrapping
from hotlap.graphs.blame import Blocked
from hotlap.pytorch.calls import REPLACES, SLOT, has_hooks

# Learning takes as long as some tens of replays save, so further lessons must be earned.
_FREE_LESSONS, _REPLAYS_FOR_A_LESSON = 8, 100


@dataclass
class Tally:
    replayed: int = 0
    steps: int = 0
    lessons: int = 0
    calls: int = 0
    obstacle: str = ""


class Steps:
    """It stands in for one model's `forward`, so hooks and other knobs stay around it."""

    def __init__(self, model: nn.Module, tally: Tally, on_obstacle: Callable[[str], None]) -> None:
        self._model, self._tally, self._on_obstacle = model, tally, on_obstacle
        self.__wrapped__ = model.forward
        setattr(self, REPLACES, None)
        self._known, self._products = Knowledge(model, []), Products()
        self._lock, self._is_blocked = threading.Lock(), False
        # Of the decoding that holds the lock.
        self._thread: int | None = None
        self._calls, self._may_change, self._is_fit, self._cache = 0, False, False, None

    @contextmanager
    def replaying(self, cache: Any, may_change: bool) -> Iterator[None]:
        """Around one decoding. `may_change` says that the job's own code runs between its steps."""
        model = self._model
        if is_replaced := vars(model).get("forward", self) is not self:
            self._tally.obstacle = "the model's forward has been replaced"
        if is_odd := not is_plain(cache):
            self._tally.obstacle = "the step has no plain cache of keys and values"
        if is_replaced or is_odd or self._is_blocked or not self._lock.acquire(blocking=False):
            yield
            return
        self._calls, self._may_change, self._is_fit, self._cache = 0, may_change, False, cache
        self._thread, self.__wrapped__ = threading.get_ident(), model.forward
        vars(model)["forward"] = self
        try:
            # The model's attributes are watched, so its slot is filled in every decoding.
            with wrapping(model, lambda call, inputs: call(**inputs)):
                yield
        finally:
            del vars(model)["forward"]
            self._cache = self._thread = None
            self._lock.release()
            settle(cache)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A logits processor may call the model too, with another cache.
        if args or self._thread != threading.get_ident() or cache_in(kwargs) is not self._cache:
            return self.__wrapped__(*args, **kwargs)
        self._calls += 1
        self._tally.steps += self._calls > 1
        if self._calls == 2 or (self._calls > 2 and self._may_change):
            self._is_fit = not self._is_blocked and self._inspect(kwargs)
        if not self._is_fit:
            return self.__wrapped__(**kwargs)
        try:
            arguments = Arguments(kwargs)
        except Blocked as error:
            self._tally.obstacle = str(error)
            return self.__wrapped__(**kwargs)
        return self._step(arguments)

    def _inspect(self, kwargs: dict[str, Any]) -> bool:
        parts = list(self._model.modules())[1:]
        if obstacle := _obstacle(self._model, parts, kwargs):
            self._tally.obstacle = obstacle
            return False
        whole, state = [part for part in parts if SLOT in vars(part)], self._known.state
        if whole != self._known.whole or (state and state.change()):
            self._known = Knowledge(self._model, whole)
        return True

    def _step(self, arguments: Arguments) -> Any:
        known, tally, forward = self._known, self._tally, self.__wrapped__
        for trace in known.traces.get(arguments.key, ()):
            if (results := trace.run(arguments)) is None:
                continue
            if trace.is_checked:
                tally.replayed, tally.calls = tally.replayed + 1, trace.calls
                return trace.output(results, arguments)
            output = forward(**arguments.kwargs)
            with self._learning():
                trace.check(results, output, arguments)
            return output
        if tally.lessons >= _FREE_LESSONS + tally.replayed // _REPLAYS_FOR_A_LESSON:
            tally.obstacle = "the model, or the path through its code, keeps changing"
        elif known.is_steady:
            tally.lessons += 1
            with self._learning():
                known.trace(forward, arguments, self._products)
        else:
            tally.lessons += known.state is None
            with known.watching(arguments.device) as watch:
                output = forward(**arguments.kwargs)
            with self._learning():
                known.learn(watch)
            return output
        return forward(**arguments.kwargs)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the job goes on with the model's own code
            is_clear = isinstance(error, Blocked)
            obstacle = str(error) if is_clear else f"the step can't be traced: {one_line(error)}"
            self._is_blocked, self._is_fit, self._known = True, False, Knowledge(self._model, [])
            self._tally.obstacle = obstacle
            self._on_obstacle(obstacle)


def _obstacle(model: nn.Module, parts: list[nn.Module], kwargs: dict[str, Any]) -> str:
    if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
        return "the job asks for attentions or hidden states"
    if model.training or torch._C._is_any_autocast_enabled():
        return "the model is in training mode or under autocast"
    if sys.getprofile():
        return "a Python profiler is running"
    if any(has_hooks(part) or "forward" in vars(part) for part in parts):
        return "a layer has hooks, or its forward has been replaced"
    return ""
