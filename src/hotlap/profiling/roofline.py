"""What bounds a piece of work: arithmetic, memory traffic, or the cost of its calls."""

from typing import Literal

from hotlap.results.profile import Limit, Peaks


def limit_of(seconds: float, flops: float, moved: float, calls: float, peaks: Peaks) -> Limit:
    """Bytes are those of each operator's inputs and outputs, so work in a cache can pass 100%."""
    least: dict[Literal["compute", "memory", "overhead"], float] = {
        "compute": flops / peaks.flops_per_second,
        "memory": moved / peaks.bytes_per_second,
        "overhead": min(calls * peaks.call_seconds, seconds),
    }
    bound = max(least, key=least.__getitem__)
    return Limit(
        bound=bound,
        share=float(least[bound] / seconds),
        compute_share=float(least["compute"] / seconds),
        memory_share=float(least["memory"] / seconds),
    )
