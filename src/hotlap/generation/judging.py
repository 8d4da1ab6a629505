"""Whether texts that differ from the baseline's are as good as the same. Raises Rejected if not.

Each test is written so that NaN fails it.
"""

import math
from collections.abc import Sequence

import torch

from hotlap.errors import Rejected
from hotlap.generation.forcing import Forced

# Standard errors, for a sample of tokens to be called unlike the model's own.
_MOST_SURPRISE = 4.5
# Rounding can move a token across the edge of top-k or top-p.
_MOST_OUTSIDE = 0.02


def require_near_ties(ours: Sequence[Forced], theirs: Sequence[Forced]) -> None:
    """Each of these texts is one that the model could give, if it rounded a little differently."""
    if not all(each.has_beams or each.regret.max() <= each.tie for each in theirs):
        raise Rejected(
            "the model no longer gives the baseline's text without the recipe: "
            "the recipe has changed it, or the job changes it between generations"
        )
    for each in ours:
        if not each.has_beams and not (gap := float(each.regret.max())) <= each.tie:
            raise Rejected(
                f"a token differs from the baseline's by {gap:.2g} in log probability, "
                f"where a near tie is within {each.tie:.1g}"
            )
    for one, other in zip(ours, theirs, strict=False):
        gaps = (one.beam_scores - other.beam_scores).abs()
        if one.has_beams and not (gaps <= one.beam_ties).all():
            gap = float(gaps.max())
            raise Rejected(f"its beam search ends on another text, whose score is {gap:.2g} away")


def require_same_distribution(sampled: Sequence[Forced]) -> int:
    """Gives the number of tokens."""
    chosen, expected, variance = (
        torch.cat([getattr(each, name)[each.real] for each in sampled]).double()
        for name in ("chosen", "expected", "variance")
    )
    possible, count = chosen.isfinite(), len(chosen)
    if (outside := count - int(possible.sum())) > max(1, _MOST_OUTSIDE * count):
        raise Rejected(f"{outside} of {count} sampled tokens are ones that the options rule out")
    surprise = float((chosen - expected)[possible].sum() / (variance[possible].sum() + 1).sqrt())
    if not abs(surprise) <= _MOST_SURPRISE:
        kind = "likely" if surprise > 0 else "unlikely"
        raise Rejected(f"it samples {kind} tokens too often ({surprise:+.1f} standard errors)")
    return count


def hold_to_perplexity(ours: Sequence[Forced], theirs: Sequence[Forced], tolerance: float) -> str:
    """The unchanged model is the judge of both. Beams are compared whole, and tokens one by one."""
    if any(each.has_beams for each in ours):
        ours_mean, theirs_mean = (
            float(torch.cat([each.chosen[each.real] for each in side]).mean())
            for side in (ours, theirs)
        )
        excess = math.expm1(theirs_mean - ours_mean)
        summary = f"their perplexity is {excess:+.2%} from that of the baseline's texts"
    else:
        regret = torch.cat([each.regret for each in ours])
        # The baseline's own texts have none, unless the recipe has changed the judge.
        own = float(torch.cat([each.regret for each in theirs]).mean()) if theirs else 0.0
        excess = math.expm1(min(max(float(regret.mean()), own), 100))
        summary = (
            f"{float((regret == 0).float().mean()):.1%} of {len(regret):,} tokens are the "
            f"baseline's own choice, and their perplexity is {excess:.2%} above that of its choices"
        )
    if not excess <= tolerance:
        raise Rejected(f"{summary}, and --tolerance is {tolerance:.2%}")
    return f"{summary} (bound {tolerance:.2%})"
