"""Calls that tidy up or keep records, which scripts often make at every step, and their cost."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.fx.traceback

from hotlap.basics.patching import replace

COLLECTING, EMPTYING, ANOMALY_MODE = "gc.collect", "empty_cache", "anomaly mode"
# Where each is looked up. Anomaly mode asks for a traceback at every operator.
CHORES: dict[str, tuple[object, str]] = {
    COLLECTING: (gc, "collect"),
    EMPTYING: (torch.cuda, "empty_cache"),
    ANOMALY_MODE: (torch.fx.traceback, "format_stack"),
}


@contextmanager
def timing_chores() -> Iterator[dict[str, float]]:
    """Gives the seconds that each has taken within the block."""
    seconds: dict[str, float] = {}

    def timed(name: str, chore: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            try:
                return chore(*args, **kwargs)
            finally:
                seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - began

        return call

    with ExitStack() as stack:
        for name, (owner, attribute) in CHORES.items():
            replace(stack, owner, attribute, timed(name, getattr(owner, attribute)))
        yield seconds
