"""Work that `generate` does several times over: for each beam, and for each use of the encoder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hotlap.generation import beams
from hotlap.generation.encoding import encoding_once
from hotlap.generation.hooks import Decoding, Generation
from hotlap.knobs.base import NO_EFFECT, Code
from hotlap.knobs.generation.base import DecodingKnob, GenerationKnob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.report.text import plural


class Beams(DecodingKnob):
    name = "beams"
    summary = "Compute once what all the beams of a prompt have in common"
    choices = ("apart", "shared")
    order = 65
    why_no_opportunity = "the job doesn't generate several beams or sequences for a prompt"
    obstacle = "PyTorch ran no decoding"
    _shared = 0

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        generating = situation.generating
        if generating is None or generating.copies == 1:
            return []
        found = Bottleneck(
            "repeated-prompts",
            "Each beam or sampled sequence computes its prompt again, and keeps a copy of it.",
            f"each prompt is there {generating.copies} times",
            situation.recording.phase_share("forward"),
        )
        is_long = generating.is_encoder_decoder or generating.prompt_tokens > generating.new_tokens
        return [relieving({cls.name: "shared"}, found, 0.3 if is_long else 0.1)]

    def read_back(self) -> str:
        if not self._shared:
            return NO_EFFECT + self.obstacle
        return f"{plural(self._shared, 'decoding')} computed each prompt once for all its sequences"

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        if obstacle := beams.obstacle(decoding):
            self.obstacle = obstacle
            return run(decoding)
        self._shared += 1
        return beams.decode_sharing(decoding, run)


class Encoder(GenerationKnob):
    name = "encoder"
    summary = "Within a generation, run the encoder once for the same input"
    choices = ("as-written", "once")
    order = 65
    why_no_opportunity = "no generation runs an encoder twice on the same input"
    _reused = 0

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if situation.generating is None or not situation.generating.encodes_again:
            return []
        share = situation.generating.encodes_again * situation.recording.phase_share("forward")
        found = Bottleneck(
            "repeated-encoder",
            "The encoder runs again on the same input. Whisper does so to detect the language, "
            "unless generate is given one.",
            f"encoding it again takes {share:.0%} of the step",
            share,
        )
        return [relieving({cls.name: "once"}, found, 1.0)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=('# If you know the language, say so: generate(..., language="en").',))

    def while_generating(self, generation: Generation) -> AbstractContextManager[Any]:
        return encoding_once(generation.model, self._note_reuse)

    def read_back(self) -> str:
        if not self._reused:
            return NO_EFFECT + self.why_no_opportunity
        return f"{plural(self._reused, 'run')} of the encoder left out"

    def _note_reuse(self, answer: Callable[[], Any]) -> Any:
        self._reused += 1
        return answer()
