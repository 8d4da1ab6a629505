"""A speed-up with its 95% interval, from log ratios of times taken in turns.

A *pair* is one process of the variant and one of the baseline; it gives one log ratio a round.
Two processes of the same code differ a little for as long as they live, so more rounds can't
narrow the interval past that: only more pairs can.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import msgspec

BAND = 0.02
PROCESS_SPREAD = 0.02
# Processes that can't be alive together also differ by the machine's drift.
DRIFT_SPREAD = 0.10
# With fewer pairs than this their spread is too uncertain to stand alone.
PAIRS_TO_TRUST = 4
# Fewer rounds than this may agree by chance, so they are taken to differ by at least this much.
_ROUNDS_TO_TRUST, _ROUND_SPREAD = 4, 0.05


class Speedup(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float

    def verdict(self) -> Literal["faster", "slower", "same", "unresolved"]:
        if self.low > 1 + BAND:
            return "faster"
        if self.high < 1 - BAND:
            return "slower"
        if self.low >= 1 - BAND and self.high <= 1 + BAND:
            return "same"
        return "unresolved"

    def inverse(self) -> "Speedup":
        return Speedup(1 / self.value, 1 / self.high, 1 / self.low)

    @property
    def log_margin(self) -> float:
        return math.log(self.high / self.low) / 2

    def times(self, other: "Speedup") -> "Speedup":
        """On top of another, which was measured apart from it."""
        value = self.value * other.value
        margin = math.exp(math.hypot(self.log_margin, other.log_margin))
        return Speedup(value, value / margin, value * margin)


def log_ratios(baseline: Sequence[float], variant: Sequence[float]) -> list[float]:
    """Round by round, for the rounds that both took part in."""
    return [math.log(old / new) for old, new in zip(baseline, variant, strict=False)]


def variance(values: Sequence[float]) -> float:
    """As `statistics.variance`, whose exact fractions are too slow to run after every round."""
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def standard_error(ratios: Sequence[float]) -> float:
    return math.sqrt(variance(ratios) / len(ratios)) if len(ratios) > 1 else math.inf


def estimate(pairs: Sequence[Sequence[float]], spread: float = PROCESS_SPREAD) -> Speedup | None:
    """The speed-up over these pairs' log ratios; None if no pair has two rounds.

    `spread` is the relative standard deviation that is assumed between processes until there
    are enough pairs to measure it.
    """
    pairs = [pair for pair in pairs if len(pair) > 1]
    if not pairs:
        return None
    count = len(pairs)
    means = [fmean(pair) for pair in pairs]
    within = fmean(standard_error(pair) ** 2 for pair in pairs)
    rounds_df = sum(len(pair) - 1 for pair in pairs)
    if rounds_df < _ROUNDS_TO_TRUST - 1:
        within = max(within, fmean(_ROUND_SPREAD**2 / len(pair) for pair in pairs))

    def half_width(pair_variance: float, df: float) -> float:
        return _t_quantile(df) * math.sqrt(pair_variance / count)

    if count >= PAIRS_TO_TRUST:
        # Pairs that happen to agree don't make the rounds any less noisy.
        half = max(half_width(variance(means), count - 1), half_width(within, rounds_df))
    else:
        assumed = within + 2 * spread**2
        observed = variance(means) if count > 1 else 0.0
        welch_df = rounds_df * (assumed / within) ** 2 if within else math.inf
        half = half_width(max(assumed, observed), welch_df)
    centre = fmean(means)
    return Speedup(math.exp(centre), math.exp(centre - half), math.exp(centre + half))


def of_separate_runs(ratio: float) -> Speedup:
    """One run's speed over another's, which came at another time and so drifted from it."""
    margin = math.exp(1.96 * math.sqrt(2) * DRIFT_SPREAD)
    return Speedup(ratio, ratio / margin, ratio * margin)


def _t_quantile(df: float) -> float:
    from scipy.special import stdtrit  # slow to import, and not needed to read a result

    return float(stdtrit(min(df, 1e6), 0.975))
