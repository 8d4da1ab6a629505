"""Running `generate` in CTranslate2."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from hotlap.engines.model_state import ModelState
from hotlap.engines.session import why_missing
from hotlap.generation.ctranslate.converting import converted, why_unconvertible
from hotlap.generation.ctranslate.decoders import Decoder
from hotlap.generation.ctranslate.requests import Refused, Request, request_for
from hotlap.generation.ctranslate.serving import Serving
from hotlap.generation.hooks import Decoding, Generation
from hotlap.generation.watched import WatchedModels
from hotlap.knobs.base import NO_EFFECT, Context, Role
from hotlap.knobs.generation.base import GenerationKnob, token_by_token
from hotlap.knobs.opportunities import Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.recipe import Mode, Value
from hotlap.report.text import plural
from hotlap.results.schema import Risk

_SAMPLING = "ctranslate2-sampling"


class GenerationEngine(GenerationKnob):
    name = "generate"
    summary = "Run Hugging Face's generate in CTranslate2, where that honours its options"
    choices = ("torch", "ctranslate2", _SAMPLING)
    role = Role.ENGINE

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._models: WatchedModels[Decoder | Refused] = WatchedModels()
        self._precision = "int8" if "weight_type" in context.delegated else "float32"
        self._served = self._conversions = 0
        self._reasons: dict[str, None] = {}

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "same distribution" if value == _SAMPLING else "exact"

    @classmethod
    def carries_out(cls, value: Value) -> Mapping[str, tuple[str, ...]]:
        return {"weight_type": ("int8",)}

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device != "cpu":
            return "hotlap runs CTranslate2 only on the CPU"
        return why_missing(["ctranslate2"], "ctranslate2")

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        found = situation.generating
        if found is None or found.engine_refuses:
            return []
        engine = {cls.name: _SAMPLING if found.samples else "ctranslate2"}
        slow = token_by_token(situation)
        in_int8 = relieving(engine | {"weight_type": "int8"}, slow, 0.7)
        exact = relieving(engine, slow, 0.6 if found.encodes_again else 0.4)
        return [in_int8] if found.engine_differs else [exact, in_int8]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return 1 + situation.parameters / 8e7

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return self._models.held_by(forward, model)

    def while_generating(self, generation: Generation) -> AbstractContextManager[Any]:
        model = generation.model
        if (watched := self._models.of(model)) is None:
            return nullcontext()
        autocast = "it is called under autocast" if torch.is_autocast_enabled("cpu") else ""
        if reason := watched.obstacle() or autocast:
            self._note(reason)
            return nullcontext()

        def convert(state: ModelState) -> Decoder | Refused:
            self._conversions += 1
            try:
                if reason := why_unconvertible(model):
                    raise Refused(reason)
                return converted(model, state.digest(), self._precision, self.context.scratch)
            except Refused as refusal:
                return refusal

        def decoder() -> Decoder:
            if isinstance(form := watched.form(convert), Refused):
                raise Refused(str(form))
            return form

        return Serving(generation, decoder, self._request_for, self._note).active()

    def _request_for(self, decoding: Decoding) -> Request:
        if decoding.config.do_sample and self.value != _SAMPLING:
            raise Refused(f"it samples, which takes {self.name}={_SAMPLING}")
        return request_for(decoding, is_exact=self._precision == "float32")

    def _note(self, reason: str) -> None:
        self._served += not reason
        if reason:
            self._reasons[reason] = None
            if self.context.is_real:
                self.say(f"leaves some calls to PyTorch: {reason}")

    def compilations(self) -> int:
        return self._conversions

    def read_back(self) -> str:
        reasons = "; ".join(self._reasons)
        if not self._served:
            return NO_EFFECT + (reasons or self.why_no_opportunity)
        served = f"CTranslate2 made {plural(self._served, 'decoding')} in {self._precision}"
        return f"{served}, and PyTorch the others: {reasons}" if reasons else served

    def read_back_of(self, name: str) -> str:
        return "CTranslate2 also rounds each layer's input" if self._served else self.read_back()
