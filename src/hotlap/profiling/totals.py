"""From figures for each call to those of the whole step."""

import numpy as np

from hotlap.profiling import counting
from hotlap.profiling.counting import Counts
from hotlap.profiling.layer_times import LayerTimes, padded
from hotlap.profiling.roofline import limit_of
from hotlap.results.profile import Peaks, Phases, Roofline, Step, Totals


def step_totals(
    step: Step, phases: Phases, times: LayerTimes, counts: Counts, parameters: int, peak_bytes: int
) -> Totals:
    return Totals(
        parameters=parameters,
        forward_flops=int(counts.by_slot[0::2, counting.FLOPS].sum()),
        backward_flops=int(counts.by_slot[1::2, counting.FLOPS].sum()),
        peak_bytes=peak_bytes,
        saved_bytes=int(counts.by_slot[0::2, counting.SAVED].sum()),
        unattributed_seconds=float(step.seconds - _outside_layers(phases) - times.means().sum()),
    )


def step_roofline(
    step: Step, phases: Phases, times: LayerTimes, counts: Counts, peaks: Peaks
) -> Roofline:
    flops, moved = counts.whole_step[[counting.FLOPS, counting.MOVED]]
    calls = _calling_seconds(phases, times, counts, peaks.call_seconds) / peaks.call_seconds
    return Roofline(peaks=peaks, step=limit_of(step.seconds, flops, moved, calls, peaks))


def _calling_seconds(phases: Phases, times: LayerTimes, counts: Counts, each: float) -> float:
    """What the step's calls cost, where none can cost more than its layer took."""
    means = times.means()
    calls = padded(counts.by_slot, len(means))[:, counting.CALLS]
    other_calls = max(counts.whole_step[counting.CALLS] - calls.sum(), 0)
    in_layers = np.minimum(calls * each, means).sum()
    return float(in_layers + min(other_calls * each, _outside_layers(phases)))


def _outside_layers(phases: Phases) -> float:
    return phases.total - (phases.forward + phases.backward)
