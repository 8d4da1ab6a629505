"""A recipe, applied to whatever a script turns out to have, except where it has its own."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hotlap.errors import HotlapError
from hotlap.knobs import registry
from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings, is_tuned
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.pytorch.calls import is_compiled_module, set_call, untune_parts
from hotlap.recipe import Mode, Value


class Applier:
    def __init__(
        self,
        recipe: Mapping[str, Value],
        mode: Mode,
        scratch: Path,
        on_problem: Callable[[HotlapError], None],
        matching_draws: bool = False,
    ) -> None:
        """`on_problem` is told of a loader that can't be changed, which is then left as it is."""
        self._recipe, self._on_problem = dict(recipe), on_problem
        self.context = Context(mode, torch.device("cpu"), scratch, matching_draws, is_script=True)
        self.scripts_own: set[str] = set()
        self.on_left_alone: Callable[[str, str], None] = lambda name, reason: None
        self._applied: set[str] = set()
        self._withdrawn: dict[str, str] = {}
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._loaders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # The script's loaders that hold the iterator of their copy.
        self._lent: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    @cached_property
    def settings(self) -> Settings:
        """Made as late as can be, so that it comes after the script's own setting up."""
        self.own_threads = torch.get_num_threads()
        settings = Settings(self._recipe, self.context)
        settings.on_process()
        return settings

    @property
    def needs_loss_scaling(self) -> bool:
        return self.context.mode == "train" and self._recipe.get("amp") == "fp16"

    def is_applied(self, name: str) -> bool:
        return name in self._applied

    def withdraw(self, name: str, reason: str) -> None:
        """Record, and say once, that a knob which was applied acts no more."""
        if name in self._applied:
            self._applied.remove(name)
            self._withdrawn[name] = self.settings.left_alone[name] = reason
            self.on_left_alone(name, reason)

    def situation(self, model: nn.Module, data: object, optimizer: Optimizer | None) -> Situation:
        machine = Situation.of_machine(self.context.mode, self.context.device)
        found = machine.with_workload(model, data, optimizer)
        return replace(found, is_script=True, threads=self.own_threads, decoding_seconds=None)

    def on_model(self, root: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        settings = self.settings
        if self.context.device.type == "cpu":
            self.context.device = devices.device_of(root)
        own = _set_up_already(root)
        self.scripts_own |= own
        reasons = dict.fromkeys(own, "the script sets it up itself") | self._withdrawn
        # Any loader may still come, and any optimizer may be the one that suits.
        situation = self.situation(root, None, optimizers[0] if optimizers else None)
        situation = replace(situation, has_loader=True, workers=1)
        if not optimizers:
            situation = replace(situation, optimizer=Situation.optimizer)
        for knob in settings.knobs:
            reason = registry.why_unavailable({knob.name: knob.value}, situation)
            if reason and knob.name != "fused_optimizer":
                reasons.setdefault(knob.name, reason)
        for name in reasons.keys() & self._recipe.keys() - settings.left_alone.keys():
            self.on_left_alone(name, reasons[name])
        self._applied |= {knob.name for knob in settings.knobs} - reasons.keys()
        settings.left_alone = {
            name: reason
            for name, reason in (settings.left_alone | reasons).items()
            if name not in self._applied
        }
        settings.on_model(root, leave_out=reasons)

    def release(self, root: nn.Module) -> None:
        if is_tuned(root):
            untune_parts(root)
            set_call(root, None)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self.settings.on_optimizer(optimizer)

    def on_loader(self, loader: DataLoader[Any]) -> Any:
        """A copy, so the script's own keeps its settings. Only persistent workers need it kept."""
        tuned = self._loaders.get(loader)
        if tuned is None:
            try:
                tuned = self.settings.on_loader(loader)
            except HotlapError as error:
                self._on_problem(error)
                return loader
            if tuned is not loader and loader.persistent_workers:
                self._loaders[loader] = tuned
        return tuned

    def iterate(self, iterate: Callable[..., Iterator[Any]], loader: DataLoader[Any]) -> Any:
        """Lightning and scripts restart persistent workers by dropping the loader's iterator."""
        if loader in self._lent and loader._iterator is None:
            self._lent.remove(loader)
            del self._loaders[loader]
        batches = iterate(tuned := self.on_loader(loader))
        if loader in self._loaders and getattr(tuned, "_iterator", None) is not None:
            loader._iterator = tuned._iterator
            self._lent.add(loader)
        return batches

    def release_loaders(self) -> None:
        while self._lent:
            self._lent.pop()._iterator = None


def _set_up_already(root: nn.Module) -> set[str]:
    parts = list(root.modules())
    # Accelerate puts its autocast inside the model's forward.
    autocast = torch.is_autocast_enabled(devices.device_of(root).type) or any(
        "_original_forward" in vars(part) for part in parts
    )
    compiled = any(is_compiled_module(p) or isinstance(p, torch.jit.ScriptModule) for p in parts)
    return {name for name, has in (("amp", autocast), ("compile", compiled)) if has}
