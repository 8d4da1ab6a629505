"""Advice for a job that generates, where no knob can make the change."""

from collections.abc import Iterator

from hotlap.knobs.opportunities import Bottleneck
from hotlap.results.profile import GenerationProfile

# A language model's head is always large, each token is read into Python, and texts vary.
NOT_OF_GENERATION = ("hot-layer", "host-sync", "noisy-machine")
_LEAST_BATCHING_GAIN = 1.2


def generation_advice(found: GenerationProfile) -> Iterator[tuple[Bottleneck, float]]:
    """Each with the part of its share that a fix may remove."""
    if share := found.recomputed_seconds / found.seconds:
        fix = "Keep each layer's keys and values, and give the model only the new token."
        yield (
            Bottleneck(
                "no-cache",
                "For each new token the model computes the whole text again. "
                + (fix if found.by_hand else "Pass use_cache=True to generate."),
                f"{share:.0%} of the step goes on tokens that an earlier call has computed",
                share,
            ),
            0.5,
        )
    if (batching := found.batching) and batching.speedup >= _LEAST_BATCHING_GAIN:
        yield (
            Bottleneck(
                "one-prompt-at-a-time",
                "Each token reads all the weights for a single prompt. If you have several, pad "
                "them on the left and generate for them together; a pipeline takes batch_size.",
                f"{batching.prompts} copies of a prompt together made {batching.speedup:.1f}× the "
                f"tokens a second, over {batching.new_tokens} new tokens; texts of unequal length "
                "gain less",
                1 - found.around_seconds / found.seconds,
            ),
            1 - 1 / batching.speedup,
        )
