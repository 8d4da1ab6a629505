"""A recipe's knobs, applied together."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hotlap.generation import hooks
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT, Context, Knob
from hotlap.pytorch.aliases import link_cut_by
from hotlap.pytorch.calls import UNTUNED, Forward, get_call, set_call, untune_parts
from hotlap.recipe import Mode, Value, label


def is_tuned(model: nn.Module) -> bool:
    return hasattr(get_call(model), UNTUNED)


def mode_for(recipe: Mapping[str, Value]) -> Mode:
    """Of a recipe that doesn't say: "infer" if one of its knobs is for inference only."""
    knobs = registry.switched_on(recipe)
    return "infer" if any("train" not in knob.modes for knob in knobs) else "train"


class Settings:
    """Each hook runs those of all the knobs. They can be called whenever the object appears."""

    def __init__(self, recipe: Mapping[str, Value], context: Context) -> None:
        recipe = registry.completed(recipe)
        self.context, context.recipe = context, recipe
        context.delegated = registry.delegated(recipe)
        context.exports = context.scratch / f"exports-{label(registry.model_changes(recipe))}"
        self._inert = registry.inert(recipe)
        # The knobs that a script got nothing from, each with the reason.
        self.left_alone: dict[str, str] = {}
        # The knobs that broke an alias of a weight, a gradient or the like, each with how.
        self.cut_links: dict[str, str] = {}
        self.knobs = [
            knob(recipe[knob.name], context)
            for knob in registry.knobs_among(recipe)
            if knob.name not in (*self._inert, *context.delegated)
            and context.mode in knob.modes
            and knob.acts(recipe[knob.name])
        ]
        context.backend = self.backend.name if self.backend else None

    @property
    def backend(self) -> Knob | None:
        """The knob that replaces eager execution."""
        return next((knob for knob in self.knobs if knob.role.is_backend), None)

    def on_process(self) -> None:
        for knob in self.knobs:
            knob.on_process()

    def on_model(self, model: nn.Module, leave_out: Collection[str] = ()) -> None:
        knobs = [knob for knob in self.knobs if knob.name not in leave_out]
        if is_tuned(model):
            untune_parts(model)
        for knob in knobs:
            if cut := link_cut_by(partial(knob.on_model, model), model):
                self.cut_links[knob.name] = cut
        tunings = [knob.while_generating for knob in knobs if knob.suits_generation]
        for generator in hooks.generators_in(model).values():
            # A replay holds a script's models, which must keep the script's recipe.
            if tunings or generator is model or is_tuned(model):
                hooks.tune(generator, tunings)
        present = get_call(model)
        call = untuned = getattr(present, UNTUNED, present)
        for knob in knobs:
            call = knob.around_forward(call, model)
        if call is not untuned:
            setattr(call, UNTUNED, untuned)
        if call is not present:
            set_call(model, call)

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for knob in self.knobs:
            if cut := link_cut_by(partial(knob.on_optimizer, optimizer), optimizer):
                self.cut_links[knob.name] = cut

    def around_step(
        self, step: Forward, optimizer: torch.optim.Optimizer, parts: Sequence[object]
    ) -> Forward:
        for knob in self.knobs:
            step = knob.around_step(step, optimizer, parts)
        return step

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        for knob in self.knobs:
            loader = knob.on_loader(loader)
        return loader

    @contextmanager
    def checking(self) -> Iterator[None]:
        self.context.is_checking = True
        try:
            yield
        finally:
            self.context.is_checking = False

    def compilations(self) -> int:
        return sum(knob.compilations() for knob in self.knobs)

    def read_back(self) -> dict[str, str]:
        inert = dict.fromkeys(self._inert, f"{NO_EFFECT}the engine runs its own kernels")
        effects = {
            knob.name: NO_EFFECT + self.left_alone[knob.name]
            if knob.name in self.left_alone
            else knob.read_back()
            for knob in self.knobs
        }
        if backend := self.backend:
            effects |= {name: backend.read_back_of(name) for name in self.context.delegated}
        return effects | inert
