"""Finding the steps and the phases in a loop that says nothing about them.

A training step ends when each optimizer has stepped, or else, once the first of them has, at the
next batch. With no optimizer it ends when backward returns. An inference step ends when the
first model returns, from a call or from a whole `generate`, or after a whole loop over tokens.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hotlap.basics.patching import patch
from hotlap.data.tokens import possible_text
from hotlap.generation.facts import prompt_of, work_of
from hotlap.generation.hooks import Generation
from hotlap.knobs.optimizer.closures import around_closure
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.places import Place, calling_place
from hotlap.pytorch.tensors import count_values, tensors_in
from hotlap.runners.stepper import LOADING
from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment
from hotlap.scripts.feed import Feed, Source
from hotlap.scripts.guesses import Guesses
from hotlap.scripts.hand_loops import HandLoops
from hotlap.scripts.listener import Ended, Listener
from hotlap.scripts.phase_clock import PhaseClock
from hotlap.scripts.rhythm import Rhythm
from hotlap.scripts.updates import Updates, innermost

# An optimizer may have its turn only every few steps.
_STEPS_WITH_PLACES = 12


class StepFinder(Attachment):
    watches_backward = True

    def __init__(
        self, applier: Applier, listener: Listener, guesses: Guesses | None = None
    ) -> None:
        super().__init__(applier)
        self.listener, self.guesses = listener, guesses or Guesses()
        self.steps = 0
        self.clock = PhaseClock(applier.context, listener.phase)
        self.feed, self.updates, self.loops = Feed(), Updates(), HandLoops()
        self.rhythm = Rhythm()
        self.scaler: torch.amp.GradScaler | None = None
        self.around_models: AbstractContextManager[Any] = nullcontext()
        # Gives the loader that is really read.
        self.confine: Callable[[Source], Any] = lambda source: source.loader
        self.backward_passes = 0
        # The lines of the first steps, each once and in order.
        self.backward_places: dict[Place | None, None] = {}
        self.update_places: dict[Place | None, None] = {}
        self._began = False
        self._trained: set[int] = set()
        self._update_depth = 0
        self._begin_step()

    @property
    def is_training(self) -> bool:
        return self.applier.context.mode == "train"

    @property
    def used_optimizers(self) -> list[Optimizer]:
        """Until one has stepped, all of them."""
        used = [each for each in self.optimizers if id(each) in self.updates.last_step]
        return used or self.optimizers

    def attach(self, stack: ExitStack) -> None:
        super().attach(stack)
        patch(stack, DataLoader, "__init__", self._make_loader)
        for owner, name, handle in (
            (_BaseDataLoaderIter, "__next__", self._fetch),
            (Optimizer, "zero_grad", self._clear_gradients),
            (torch.amp.GradScaler, "step", self._scaled_update),
        ):
            patch(stack, owner, name, self.outermost(handle))

    def finish(self) -> None:
        """At the end of the loop: a step that was only waiting for its next batch is whole."""
        self._end_step_if_whole()
        self.clock.enter("other")

    # Data

    def iterate(self, iterate: Callable[..., Iterator[Any]], loader: DataLoader[Any]) -> Any:
        source = self.feed.source_of(loader.dataset)
        source.given, source.starts = loader, source.starts + 1
        source.loader = self.busy(self.applier.on_loader, loader)
        return self._loading(source, None, lambda: iterate(self.confine(source)))

    def _fetch(self, fetch: Callable[..., Any], iterator: _BaseDataLoaderIter) -> Any:
        source = self.feed.source_of(iterator._dataset)
        batch = self._loading(source, iterator, lambda: fetch(iterator))
        self.feed.fetched(source, iterator, batch)
        self.listener.fetched(batch)
        return batch

    def _loading(self, source: Source, iterator: object | None, load: Callable[[], Any]) -> Any:
        self._end_step_if_whole()
        self.loops.forget()
        trains = self.feed.asked(source, iterator)
        if self.is_training and self.steps:
            self.clock.set_validating(not trains)
        self.clock.enter(LOADING)
        asked = time.perf_counter()
        try:
            return self.busy(load)
        finally:
            self.clock.note_wait(time.perf_counter() - asked)
            self.clock.enter("other" if self.applier.context.device.type == "cpu" else "transfer")

    def _make_loader(
        self, make: Forward, loader: DataLoader[Any], /, *args: Any, **kw: Any
    ) -> None:
        make(loader, *args, **kw)
        self.places.setdefault(f"loader {id(loader.dataset)}", calling_place())

    # Models

    def call_model(
        self, call: Forward, module: nn.Module, root: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        is_validation = self.is_training and self._is_validation(module, root)
        self.feed.used(is_validation)
        if is_validation:
            self.clock.set_validating(True)
            return self.busy(call, module, *args, **kwargs)
        if not self.is_training:
            self.loops.before(module, args, kwargs, self._end_step)
        self._begin_call(module, root, args, kwargs)

        def run() -> Any:
            with self.around_models:
                return self.busy(call, module, *args, **kwargs)

        output = self.listener.called(module, args, kwargs, run)
        if not self.is_training and self.loops.keeps_step_open(module, output):
            self.feed.trained()
            self.clock.enter("other")
        else:
            self._end_call(module)
        return output

    def generate(self, generation: Generation, root: nn.Module, run: Callable[[], Any]) -> Any:
        if self.loops.is_open:
            self._end_step()
        self.feed.used(False)
        self._begin_call(generation.model, root, (prompt_of(generation),), {})
        with self.around_models:
            output = self.busy(run)
        self._values = work_of(generation, output)
        self._texts.clear()
        self._end_call(generation.model)
        return output

    def _begin_call(self, module: nn.Module, root: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._began:
            self._began = True
            self.listener.began()
            self._begin_step()
            self.clock.forget_validation()
        if self.steps <= 1 and module is root and self.loops.rounds <= 1:
            self.places.setdefault(f"call {self._name(root)}", calling_place())
        self.clock.set_validating(False)
        if not self.is_training:
            self.rhythm.note(module, self.steps)
        # Without gradients, a model that trains may be given other samples than the step's.
        is_aside = id(root) in self._trained and not torch.is_grad_enabled()
        if len(self._input_sizes) <= self._passes and not is_aside:
            self._input_sizes.append(self.guesses.samples_in(module, args, kwargs))
            self._values += count_values((args, kwargs))
            self._texts.append(possible_text((args, kwargs)))
        self.clock.enter("forward")  # it lasts until backward, so that the loss is in it

    def _end_call(self, module: nn.Module) -> None:
        if not self.is_training and self.rhythm.ends_a_step(module):
            self.feed.trained()
            self._end_step()

    def _is_validation(self, module: nn.Module, root: nn.Module) -> bool:
        validating = self.clock.is_validating
        if not torch.is_grad_enabled():
            # A frozen teacher, or a target network, is part of the step.
            if validating or not self._began or id(root) not in self._trained:
                return validating or not self._began
            return not module.training or self.guesses.is_validation()
        self.guesses.note_training_call()
        self._trained.add(id(root))
        return validating and self.feed.may_be_validating and not module.training

    def _name(self, root: nn.Module) -> str:
        return next(name for name, each in self.roots.items() if each is root)

    # Gradients and updates

    def backward(self, backward: Forward, /, *args: Any, **kwargs: Any) -> None:
        self.backward_passes += 1
        if not (self.is_training and self._began):
            super().backward(backward, *args, **kwargs)
            return
        self._note_place(self.backward_places)
        self.clock.set_validating(False)
        self.feed.trained()
        self._passes += 1
        self.clock.enter("backward")
        for loss in tensors_in(args[:1] or kwargs.get("tensors")):
            self.busy(self.listener.loss, loss)
        try:
            super().backward(backward, *args, **kwargs)
        finally:
            self.clock.enter("other")
        if not self._update_depth and not self.optimizers:
            self._end_step()

    def _clear_gradients(self, clear: Forward, /, *args: Any, **kwargs: Any) -> None:
        before = self.clock.phase
        self.clock.enter("optimizer")
        try:
            self.busy(clear, *args, **kwargs)
        finally:
            self.clock.enter(before)

    def _scaled_update(
        self,
        step: Forward,
        scaler: torch.amp.GradScaler,
        optimizer: Optimizer,
        *args: Any,
        **kw: Any,
    ) -> Any:
        """It is a step even where the scaler skips the update."""
        self.scaler = scaler
        self._begin_update()
        result = step(scaler, optimizer, *args, **kw)
        self._end_update(innermost(optimizer))
        return result

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._update_depth:
            self._note_place(self.update_places)
        self._begin_update()

        def timed(closure: Callable[[], Any]) -> Any:
            self.clock.enter("other")
            try:
                return closure()
            finally:
                self.clock.enter("optimizer")

        changed = around_closure(args, kwargs, timed)
        self._has_closure |= changed is not None
        return super().before_update(optimizer, *(changed or (args, kwargs))) or changed

    def after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        super().after_update(optimizer, args, kwargs)
        self._end_update(optimizer)

    def _note_place(self, places: dict[Place | None, None]) -> None:
        if self.steps < _STEPS_WITH_PLACES:
            places.setdefault(calling_place())

    def _begin_update(self) -> None:
        self._update_depth += 1
        self.clock.enter("optimizer")

    def _end_update(self, optimizer: Optimizer) -> None:
        self._update_depth -= 1
        if self._update_depth or not (self.is_training and self._began):
            return
        self.clock.enter("other")
        self.feed.trained()
        self.note_optimizers([optimizer])
        if self.updates.add(optimizer, self.steps, self.optimizers):
            self._end_step()

    # Steps

    def _begin_step(self) -> None:
        self.updates.in_this_step.clear()
        self._input_sizes: list[int] = []
        self._texts: list[Any] = []
        # The first step begins at a model's call, which may be inside a closure already.
        self._passes, self._values, self._has_closure = 0, 0, bool(self._update_depth)
        self.clock.begin_step()

    def _end_step_if_whole(self) -> None:
        """Once an optimizer has stepped, or a loop has made a token, nothing more need come."""
        if (self.updates.in_this_step and not self._update_depth) or self.loops.is_open:
            self._end_step()

    def _end_step(self) -> None:
        self.clock.set_validating(False)
        samples = self.feed.take_samples(self._passes)
        # Only with accumulation does each pass have samples of its own.
        repeats = self._has_closure or len(self.updates.last_step) > 1
        own = slice(1 if repeats else max(self._passes, 1))
        made = self.loops.take()
        loader = self.feed.training and self.feed.training.loader
        samples = self.guesses.samples_of_step(samples, loader, sum(self._input_sizes[own]))
        samples = max(made.rows or samples, 1)
        waited, validation = self.clock.waited, self.clock.validation_seconds
        step = Ended(samples, waited, validation, made.work or self._values, self._texts[own], made)
        self.steps += 1
        self.clock.enter("other")
        self._begin_step()
        self.listener.ended(step)
