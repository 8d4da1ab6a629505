"""What a knob finds in a job, and the bottlenecks that several knobs relieve."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hotlap.knobs.recording import Operator
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.report.text import plural

_LARGEST_SHARE = 0.99
# With fewer values in its inputs, a product takes as long in any precision.
_LARGE_PRODUCT = 4096


class Bottleneck(NamedTuple):
    code: str
    message: str
    evidence: str
    share: float
    # The code of a wider bottleneck that this one is a part of.
    within: str = ""


@dataclass(frozen=True, eq=False)
class Opportunity:
    """Settings that are worth a trial. `profile` gives them as advice, and `tune` tries them."""

    settings: Mapping[str, Value]
    # The speed-up that is expected of them. Those that promise none are tried last.
    gain: float = 1.0
    bottleneck: Bottleneck | None = None
    # It answers another question than the one asked, so `tune` needs `--allow`.
    changes_job: bool = False
    # It saves work that is left when a cache has taken its part of the same bottleneck.
    outlasts_cache: bool = False


def gain_of(saved_share: float) -> float:
    """Amdahl's law."""
    return 1 / (1 - min(saved_share, _LARGEST_SHARE))


def relieving(settings: Mapping[str, Value], bottleneck: Bottleneck, part: float) -> Opportunity:
    """Settings that remove this part of the bottleneck's time."""
    return Opportunity(settings, gain_of(part * bottleneck.share), bottleneck)


def waiting_for_data(situation: Situation) -> Bottleneck:
    share = situation.recording.phase_share("data", "transfer")
    return Bottleneck(
        "input-bound",
        "The model waits for its data. Load in worker processes, or make loading cheaper.",
        f"loading and transfer take {share:.0%} of the step, "
        f"with {plural(situation.workers, 'worker')}",
        share,
    )


def updating_weights(situation: Situation) -> Bottleneck:
    share = situation.recording.phase_share("optimizer")
    return Bottleneck(
        "optimizer-heavy",
        "The optimizer takes much of the step. Fuse it, or update less often with larger batches.",
        f"{situation.optimizer} takes {share:.0%} of the step",
        share,
    )


def full_precision(situation: Situation) -> Bottleneck:
    recording = situation.recording
    share = recording.share(_is_large_float32_product)
    measured = "".join(
        f"; the heaviest ran at {speedup:.1f}× the speed in {name}"
        for name, speedup in list(recording.operators.half_speedups.items())[:1]
    )
    return Bottleneck(
        "full-precision",
        "Matrix products run in fp32, and this device is faster in a lower precision.",
        f"fp32 products and convolutions take {share:.0%} of the step{measured}",
        share,
    )


def eager_execution(situation: Situation) -> Bottleneck:
    """What running the model as one graph can save."""
    recording = situation.recording
    calls, passes = recording.call_share, memory_bound_share(situation)
    convolutions = convolution_share(situation)
    if calls > passes:
        return Bottleneck(
            "overhead-bound",
            "The operators are so small that calling them costs much of the step. "
            "Run the model as one graph, or on larger batches.",
            f"{recording.operators.calls:,} calls take about {calls:.0%} of the step, "
            f"and operators other than matrix products {passes:.0%}",
            calls + passes,
        )
    return Bottleneck(
        "unfused",
        "Each operator makes its own pass over memory. Run the model as one graph, to fuse them.",
        f"operators other than matrix products take {passes:.0%} of the step, "
        + (f"the convolutions that they would join {convolutions:.0%}, " if convolutions else "")
        + f"and calling them all {calls:.0%}",
        calls + passes + convolutions,
    )


def memory_bound_share(situation: Situation) -> float:
    return situation.recording.share(lambda operator: not operator.is_product)


def convolution_share(situation: Situation) -> float:
    return situation.recording.share(lambda operator: operator.is_convolution)


def saved_by_graph(situation: Situation, calls: float, fusing: float, convolutions: float) -> float:
    """The share of the step that goes, where a graph saves these parts of each kind of work."""
    return (
        calls * situation.recording.call_share
        + fusing * memory_bound_share(situation)
        + convolutions * convolution_share(situation)
    )


def engine_gain(situation: Situation, engine: str) -> float:
    """In fp32. The parts that each saves only decide which is tried first."""
    is_behind = engine == ("onnxruntime" if situation.device == "cuda" else "openvino")
    saved = saved_by_graph(situation, calls=0.85, fusing=0.7, convolutions=0.35)
    return gain_of(saved * (0.9 if is_behind else 1.0))


def _is_large_float32_product(operator: Operator) -> bool:
    values = sum(map(math.prod, operator.inputs))
    return operator.is_product and operator.is_float32 and values >= _LARGE_PRODUCT
