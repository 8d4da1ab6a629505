"""The first tokens that one call shares with the last, computed once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotlap.generation import hooks
from hotlap.generation.facts import PROMPT_TOKENS_FOR_ONE
from hotlap.generation.hooks import Decoding
from hotlap.generation.prefixes import Prefixes, Tally
from hotlap.generation.watched import WatchedModels
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.generation.base import DecodingKnob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward

_SHORTEST_PROMPT = 48


class Prefix(DecodingKnob):
    name = "prefix"
    summary = "Compute once the first tokens that a causal model's call shares with the last one"
    choices = ("recomputed", "cached")
    order = 58
    why_no_opportunity = "no causal model from Hugging Face reads long prompts, or whole texts"

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._models: WatchedModels[Prefixes] = WatchedModels()
        self._tally = Tally()

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        share, found = situation.recording.phase_share("forward"), situation.generating
        if found and not found.is_encoder_decoder and found.prompt_tokens >= _SHORTEST_PROMPT:
            prompt = found.prompt_tokens
            share *= prompt / (prompt + PROMPT_TOKENS_FOR_ONE * found.new_tokens)
            evidence = f"reading {prompt:,} tokens takes about {share:.0%} of the step"
        elif not found and situation.can_generate:
            evidence = f"the model's calls take {share:.0%} of the step"
        else:
            return []
        repeated = Bottleneck(
            "repeated-prefix",
            "Each call reads its text from the start. If the texts begin alike, as with a system "
            "prompt or in a loop that adds a token at a time, keep the cache of that part.",
            evidence,
            share,
        )
        return [relieving({cls.name: "cached"}, repeated, 0.5)]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return situation.parameters / 2e8

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        forward = self._models.held_by(forward, model)
        if "" not in hooks.generators_in(model) or model.main_input_name != "input_ids":
            return forward

        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 1 or (args and "input_ids" in kwargs) or hooks.is_generating():
                return forward(*args, **kwargs)
            if self.context.backend or self.context.deferred:
                self._tally.obstacle = "another knob runs the model's calls"
            elif torch.is_grad_enabled():
                self._tally.obstacle = "the model is called with gradients on"
            elif prefixes := self._prefixes_of(model):
                return prefixes.call(forward, dict(zip(["input_ids"], args, strict=False)) | kwargs)
            return forward(*args, **kwargs)

        return call

    def read_back(self) -> str:
        tally = self._tally
        if not tally.reused:
            return NO_EFFECT + (tally.obstacle or "no call began with the tokens of the last one")
        return f"{tally.reused:,} of {tally.tokens:,} tokens were computed by an earlier call"

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        prefixes = self._prefixes_of(decoding.model)
        return prefixes.decode(decoding, run) if prefixes else run(decoding)

    def _prefixes_of(self, model: Any) -> Prefixes | None:
        if (watched := self._models.of(model)) is None:
            return None
        if model.config.is_encoder_decoder:
            self._tally.obstacle = "an encoder reads its whole input at once"
        elif obstacle := watched.obstacle():
            self._tally.obstacle = obstacle
        else:
            return watched.form(lambda _: Prefixes(model, self._tally))
        return None
