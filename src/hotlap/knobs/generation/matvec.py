"""Fewer bytes read for each token, with the same tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotlap.generation.hooks import Decoding
from hotlap.generation.lean_layers import LeanLayers, Tally
from hotlap.generation.watched import WatchedModels
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.generation.base import DecodingKnob, token_by_token
from hotlap.knobs.opportunities import Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.nn.matvec import MOST_ROWS, why_no_kernel
from hotlap.pytorch.calls import Forward
from hotlap.recipe import Value
from hotlap.report.text import plural


class Matvec(DecodingKnob):
    name = "matvec"
    summary = "Decode with a kernel that reads fewer bytes of the weights, for the same tokens"
    choices = ("torch", "lean")
    order = 55  # after weight_type, whose layers it leaves alone
    why_no_opportunity = "it is for generating a few sequences at a time on the CPU"

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._models: WatchedModels[LeanLayers] = WatchedModels()
        self._tally = Tally()

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.device == "cpu" else "its kernel is for the CPU"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        found = situation.generating
        if found is None or situation.device != "cpu" or found.prompts * found.beams > MOST_ROWS:
            return []
        is_fit = found.dtype in (torch.float32, torch.bfloat16)
        return [relieving({cls.name: "lean"}, token_by_token(situation), 0.3)] * is_fit

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return situation.parameters / 1e8

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return self._models.held_by(forward, model)

    def read_back(self) -> str:
        tally, screened = self._tally, self._tally.screened
        effects = {
            f"{plural(tally.layers, 'layer')} ran in hotlap's kernel": tally.layers,
            f"{tally.halved} of them had weights that fit in 16 bits": tally.halved,
            f"an int8 copy found the best tokens in {plural(screened, 'step')}": screened,
        }
        reason = self.obstacle or "no decoding ran a plain linear layer on a few rows"
        return "; ".join(text for text, count in effects.items() if count) or NO_EFFECT + reason

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        if (watched := self._models.of(decoding.model)) is None:
            return run(decoding)
        if reason := why_no_kernel() or watched.obstacle():
            self.leave_alone(reason)
            return run(decoding)
        with watched.form(lambda _: LeanLayers(decoding.model, self._tally)).serving(decoding):
            return run(decoding)
