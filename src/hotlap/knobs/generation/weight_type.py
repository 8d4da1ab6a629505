"""Smaller weights for decoding, which reads all of them for each token."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from hotlap.generation.hooks import Generation
from hotlap.generation.small_weights import small_layers
from hotlap.generation.watched import WatchedModels
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.generation.base import GenerationKnob, token_by_token
from hotlap.knobs.opportunities import Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.nn.matvec import why_no_kernel
from hotlap.pytorch.calls import SLOT, Forward, calling
from hotlap.recipe import Mode, Value
from hotlap.report.text import plural
from hotlap.results.schema import Risk


class WeightType(GenerationKnob):
    name = "weight_type"
    summary = "Keep a copy of the weights in fewer bits, for generate to read at each token"
    choices = ("as-loaded", "bf16", "int8")

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._models: WatchedModels[dict[nn.Module, Forward]] = WatchedModels()
        self._layers = 0

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "approximate"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        is_unfit = value == "int8" and situation.device != "cpu"
        return "hotlap runs int8 weights only on the CPU" if is_unfit else None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if (found := situation.generating) is None:
            return []
        parts = {"int8": 0.4} | ({"bf16": 0.25} if found.dtype.itemsize > 2 else {})
        slow = token_by_token(situation)
        return [relieving({cls.name: value}, slow, part) for value, part in parts.items()]

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return self._models.held_by(forward, model)

    @contextmanager
    def while_generating(self, generation: Generation) -> Iterator[None]:
        watched = self._models.of(generation.model)
        unbuilt = why_no_kernel() if self.context.device.type == "cpu" else ""
        with ExitStack() as stack:
            if watched and (reason := unbuilt or watched.obstacle()):
                self.leave_alone(reason)
            elif watched:
                layers = watched.form(lambda _: small_layers(generation.model, self.value))
                self._layers = max(self._layers, len(layers))
                # Another thread's generation may have put them there already.
                for layer in [layer for layer in layers if SLOT not in vars(layer)]:
                    stack.enter_context(calling(layer, layers[layer]))
            yield

    def read_back(self) -> str:
        if self._layers:
            return f"{plural(self._layers, 'layer')} decoded with {self.value} weights"
        return NO_EFFECT + (self.obstacle or "no generation had a plain linear layer")
