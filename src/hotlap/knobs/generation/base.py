"""What the knobs for `generate` have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hotlap.generation import hooks
from hotlap.generation.hooks import Decoding, Generation
from hotlap.knobs.base import Code, Knob, Role
from hotlap.knobs.opportunities import Bottleneck
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value


class GenerationKnob(Knob):
    """It acts in `while_generating`, and leaves the model as it was outside it.

    The checks rely on that: they ask the unchanged model what it makes of a text that differs.
    """

    modes = ("infer",)
    role = Role.KERNELS
    suits_generation = needs_hotlap = True
    why_no_opportunity = "the job never calls Hugging Face's generate"
    # Why it last left a call alone.
    obstacle = ""

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=(f"# Only hotlap can do {cls.name}={value}: use hotlap.apply.",))

    def leave_alone(self, obstacle: str) -> None:
        self.obstacle = obstacle
        if self.context.is_real:
            self.say(f"leaves some calls alone: {obstacle}")


class DecodingKnob(GenerationKnob):
    """It acts only on the loop over tokens."""

    def while_generating(self, generation: Generation) -> AbstractContextManager[Any]:
        return hooks.decoding_by(generation.model, self.decode)

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        """Return what `run(decoding)` does, by any means."""
        raise NotImplementedError


def token_by_token(situation: Situation) -> Bottleneck:
    share = situation.recording.phase_share("forward")
    return Bottleneck(
        "token-by-token",
        "Each new token reads all the weights again.",
        f"generating takes {share:.0%} of the step",
        share,
    )
