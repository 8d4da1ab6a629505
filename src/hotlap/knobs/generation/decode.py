"""Each decode step replayed, without the model's Python code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from hotlap.generation.caches import cache_in
from hotlap.generation.hooks import Decoding
from hotlap.generation.processors import cheaper
from hotlap.generation.replay.steps import Steps, Tally
from hotlap.generation.watched import PerModel
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.generation.base import DecodingKnob, token_by_token
from hotlap.knobs.opportunities import Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward


class Decode(DecodingKnob):
    name = "decode"
    summary = "Trace the step that makes one token, and replay it without the model's Python code"
    choices = ("eager", "replayed")
    # After the knobs that may take a decoding away from PyTorch.
    order = 70

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if situation.generating is None or situation.generating.new_tokens < 2:
            return []
        found = token_by_token(situation)._replace(
            code="decoding-in-python",
            message="Each new token runs the model's Python code again, with the same outcome.",
        )
        return [relieving({cls.name: "replayed"}, found, 0.2)]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return 1.0

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._tally = Tally()
        self._steps = PerModel(lambda model: Steps(model, self._tally, self._give_way))

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return self._steps.held_by(forward, model)

    def compilations(self) -> int:
        return self._tally.lessons

    def read_back(self) -> str:
        tally = self._tally
        if not tally.replayed:
            return NO_EFFECT + (tally.obstacle or "PyTorch ran too few decode steps")
        effect = (
            f"{tally.replayed:,} of {tally.steps:,} decode steps were replayed, "
            f"as {tally.calls:,} calls each"
        )
        return f"{effect}; otherwise {tally.obstacle}" if tally.obstacle else effect

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        if (steps := self._steps.of(decoding.model)) is None:
            return run(decoding)
        with steps.replaying(cache_in(decoding.kwargs), _runs_the_jobs_code(decoding)):
            return run(replace(decoding, processors=cheaper(decoding.processors)))

    def _give_way(self, obstacle: str) -> None:
        if self.context.is_real:
            self.say(f"runs the model's own code, since {obstacle}")


def _runs_the_jobs_code(decoding: Decoding) -> bool:
    """Between steps, where it could change the model."""
    parts = [*decoding.processors, *decoding.stopping, decoding.kwargs.get("streamer")]
    return any(
        not getattr(part, "__module__", "").startswith(("transformers.", "hotlap."))
        or "Prefix" in type(part).__name__  # it calls the job's prefix_allowed_tokens_fn
        for part in parts
        if part is not None
    )
