"""What the knobs for `generate` have in common."""

from hotlap.knobs.base import Knob, Role
from hotlap.knobs.opportunities import Bottleneck
from hotlap.knobs.situation import Situation


class GenerationKnob(Knob):
    """It acts in `while_generating`, and leaves the model as it was outside it.

    The checks rely on that: they ask the unchanged model what it makes of a text that differs.
    """

    modes = ("infer",)
    role = Role.KERNELS
    suits_generation = needs_hotlap = True
    why_no_opportunity = "the job never calls Hugging Face's generate"


def token_by_token(situation: Situation) -> Bottleneck:
    share = situation.recording.phase_share("forward")
    return Bottleneck(
        "token-by-token",
        "Each new token reads all the weights again.",
        f"generating takes {share:.0%} of the step",
        share,
    )
