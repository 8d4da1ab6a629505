"""The caller's own loop as a runner, for `hotlap.watch`."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn
from torch.optim import Optimizer

from hotlap.pytorch.calls import Forward
from hotlap.pytorch.tensors import holds_any
from hotlap.recipe import Mode
from hotlap.scripts.applier import Applier
from hotlap.scripts.held_loop import HeldLoop
from hotlap.scripts.step_finder import StepFinder
from hotlap.workload import Origin

# The loop may end at any step, so a block is at most this share of the steps so far.
_BLOCK_SHARE = 0.125


class WatchedLoop(HeldLoop):
    """`drive` runs from the loop's first step on, and the loop goes on alone when it returns."""

    def __init__(self, mode: Mode | None, scratch: Path, drive: Callable[[], None]) -> None:
        super().__init__(Applier({}, mode or "train", scratch, lambda error: None))
        self.origin = Origin("your loop", "the loop's own data")
        self.finder = (
            _FirstCallDecides(self.applier, self)
            if mode is None
            else StepFinder(self.applier, self)
        )
        self._drive, self._patches = drive, ExitStack()
        self._driver = greenlet(self._run_driver)
        self._has_ended = False

    def attach(self) -> None:
        made_before = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
        self.finder.note_optimizers(each for each in made_before if hasattr(each, "param_groups"))
        self.finder.attach(self._patches)

    def detach(self) -> None:
        """The loop is over: let the driver finish with what it has."""
        if self._driver:
            self.finder.finish()
        self._has_ended = True
        if self._driver:
            self._hold(None)
        self._patches.close()

    def longest_block(self) -> float:
        return max(1, int(self.finder.steps * _BLOCK_SHARE))

    def began(self) -> None:
        self.mode = self.applier.context.mode
        # A notebook holds old optimizers too. Those of other models are noted when they step.
        parameters = [p for root in self.finder.roots.values() for p in root.parameters()]
        self.finder.keep_optimizers(lambda optimizer: holds_any(optimizer, parameters))
        self.refresh()
        self._driver.parent = getcurrent()
        self._hold(True)

    def _run_driver(self, _: object) -> None:
        try:
            self._drive()
        finally:
            self._patches.close()

    def _resume(self) -> Any:
        return None if self._has_ended else super()._resume()

    def _hold(self, message: object) -> None:
        if not self._driver.dead:
            super()._hold(message)


class _FirstCallDecides(StepFinder):
    def call_model(
        self, call: Forward, module: nn.Module, root: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        if self.calls == 1:
            trains = torch.is_grad_enabled() and (module.training or self.optimizers)
            self.applier.context.mode = "train" if trains else "infer"
        return super().call_model(call, module, root, args, kwargs)
