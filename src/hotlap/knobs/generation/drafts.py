"""Several tokens for each reading of the weights, where the text repeats what came before."""

from collections.abc import Callable
from typing import Any

from hotlap.generation.drafts import MOST_ROWS, Drafting, decode_drafting
from hotlap.generation.hooks import Decoding
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.generation.base import DecodingKnob, token_by_token
from hotlap.knobs.opportunities import Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.report.text import plural

# What one more token in a pass costs, as a share of the pass. On the CPU, PyTorch's own kernels
# take up to twice as long for a few rows as for one.
_COST, _COST_IN_TORCH_ON_CPU = 0.15, 0.45


class Drafts(DecodingKnob):
    name = "drafts"
    summary = "Guess the next tokens from the text so far, and verify several in one pass"
    choices = ("off", "lookup")
    order = 67  # its drafts are out of the cache again before the knobs before it see that
    why_no_opportunity = "it is for generating a few sequences at a time, without beams"

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._drafting = Drafting()

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        found = situation.generating
        if found is None or found.beams > 1 or 2 * found.prompts > MOST_ROWS:
            return []
        part = 0.05 if found.samples or found.prompts > 1 else 0.25
        return [relieving({cls.name: "lookup"}, token_by_token(situation), part)]

    def read_back(self) -> str:
        drafting = self._drafting
        if not drafting.drafted:
            return NO_EFFECT + (drafting.obstacle or "no guess was likely enough to try")
        right = drafting.tokens - drafting.passes
        return (
            f"{plural(drafting.tokens, 'token')} took {plural(drafting.passes, 'pass')}; "
            f"{right:,} of {drafting.drafted:,} guesses were right"
        )

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        is_dear = decoding.input_ids.is_cpu and self.context.recipe.get("matvec") != "lean"
        cost = _COST_IN_TORCH_ON_CPU if is_dear else _COST
        return decode_drafting(decoding, run, self._drafting, cost)
