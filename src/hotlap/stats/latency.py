"""Latency percentiles, only where the sample supports them."""

import math
from collections.abc import Sequence

# A percentile with fewer timings than this beyond it is little more than the slowest one seen.
_TIMINGS_BEYOND = 5


def percentile(seconds: Sequence[float], percent: int) -> float | None:
    if len(seconds) * (100 - percent) < _TIMINGS_BEYOND * 100:
        return None
    return sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1]
