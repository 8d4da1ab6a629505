"""From what was measured of an entry to its row in the result."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from hotlap.knobs.base import NO_EFFECT
from hotlap.profiling.step_times import StepTimes
from hotlap.recipe import Mode
from hotlap.results.schema import Latency, Measured, Pair, Risk, Variant, Verdict
from hotlap.stats.latency import percentile
from hotlap.stats.speedup import BAND, Speedup
from hotlap.trials import whole_job
from hotlap.trials.entry import Entry
from hotlap.trials.race import Race, Replicate

_STEPS_KEPT_PER_BLOCK = 50


def baseline_row(baseline: Entry, replicates: Sequence[Replicate], mode: Mode) -> Measured:
    if any(replicate.blocks.get(baseline) for replicate in replicates):
        return Measured(**_measurements(baseline, baseline, replicates, mode))
    alone = _measurements(baseline, baseline, [Replicate({baseline: baseline.lone_blocks})], mode)
    alone.pop("timings", None)  # they are no pair
    return Measured(**alone)


def variant_row(
    entry: Entry, baseline: Entry, race: Race, mode: Mode, risk: Risk
) -> Variant | None:
    """None while nothing is known of it."""
    if entry.stopped:
        return Variant(
            name=entry.name,
            recipe=dict(entry.recipe),
            verdict=entry.stopped.verdict,
            reason=entry.stopped.reason,
            risk=risk,
            metric=entry.metric,
            changed_texts=entry.changed_texts,
        )
    speedup = race.over_baseline(entry)
    if speedup is None:
        return None
    verdict = speedup.verdict()
    if verdict == "faster" and is_idle(entry, baseline):
        verdict = "unresolved"
    row = Variant(
        **_measurements(entry, baseline, race.replicates, mode),
        name=entry.name,
        verdict=verdict,
        reason=_reason(entry, verdict, speedup),
        speedup=speedup,
        risk=risk,
        check=entry.check,
        changed_texts=entry.changed_texts,
    )
    if verdict == "faster":
        row.payback_steps = payback_steps(row, baseline_row(baseline, race.replicates, mode))
    return row


def payback_steps(row: Variant, baseline: Measured) -> int | None:
    if not (row.speedup and row.seconds and row.speedup.value > 1):
        return None
    extra = sum(
        sign * ((each.startup_seconds or 0.0) + each.recompile_seconds)
        for sign, each in ((1, row), (-1, baseline))
    )
    return max(0, math.ceil(extra / (row.seconds * (row.speedup.value - 1))))


def has_no_effect(effect: str) -> bool:
    return effect.startswith(NO_EFFECT)


def is_idle(entry: Entry, other: Entry) -> bool:
    """Whether it only adds settings to the other's, none of which had any effect."""
    added = [name for name in entry.recipe if name not in other.recipe]
    only_adds = added and other.recipe.items() <= entry.recipe.items()
    return bool(only_adds) and all(has_no_effect(entry.effects.get(name, "")) for name in added)


def _measurements(
    entry: Entry, baseline: Entry, replicates: Sequence[Replicate], mode: Mode
) -> dict[str, Any]:
    found: dict[str, Any] = {
        "recipe": dict(entry.recipe),
        "peak_bytes": entry.peak_bytes,
        "metric": entry.metric,
        "trained": entry.trained,
        "effects": entry.effects,
        "footprint": entry.footprint,
        "inference": entry.inference,
        "recompile_seconds": entry.recompile_seconds,
    }
    replicates = [replicate for replicate in replicates if replicate.blocks.get(entry)]
    if not replicates:
        return found
    blocks = [block for replicate in replicates for block in replicate.blocks[entry]]
    steps = [seconds for block in blocks for seconds in block.each]
    per_sample = geometric_mean(geometric_mean(each.per_sample(entry)) for each in replicates)
    samples = sum(block.samples for block in blocks) / len(steps)
    times = StepTimes(blocks)
    if entry.phase_block:
        times.add_phases(entry.phase_block)
    return found | {
        "phases": times.phases(),
        "seconds": per_sample * samples,
        "samples": int(samples) if samples.is_integer() else samples,
        "samples_per_second": 1 / per_sample,
        "tokens_per_second": _tokens_a_sample(baseline, replicates) / per_sample or None,
        "latency": Latency(*(percentile(steps, p) for p in (50, 90, 99)))
        if mode == "infer"
        else None,
        "startup_seconds": entry.startup_seconds(per_sample),
        "whole_job": whole_job.estimate(entry, baseline, blocks, per_sample),
        "timings": [_pair(entry, baseline, replicate) for replicate in replicates],
    }


def _tokens_a_sample(baseline: Entry, replicates: Sequence[Replicate]) -> float:
    """The baseline's serve every row, so that rows don't differ by the texts that they met."""
    blocks = [block for replicate in replicates for block in replicate.blocks.get(baseline, [])]
    blocks = blocks or baseline.lone_blocks
    tokens = sum(block.new_tokens or block.tokens for block in blocks)
    return tokens / max(sum(block.samples for block in blocks), 1)


def _pair(entry: Entry, baseline: Entry, replicate: Replicate) -> Pair:
    steps = [
        round(seconds, 7)
        for block in replicate.blocks[entry]
        for seconds in block.each[:: math.ceil(len(block.each) / _STEPS_KEPT_PER_BLOCK)]
    ]
    ours = replicate.per_sample(entry)
    return Pair(
        per_sample=ours,
        baseline_per_sample=replicate.per_sample(baseline)[: len(ours)],
        steps=steps,
        in_turns=replicate.in_turns,
    )


def _reason(entry: Entry, verdict: Verdict, speedup: Speedup) -> str:
    reach = max(speedup.high - 1, 1 - speedup.low)
    reasons = {
        "faster": f"at least {speedup.low:.2f}× faster",
        "slower": f"at least {1 / speedup.high:.2f}× slower",
        "same": f"the same, within ±{BAND:.0%}",
        "unresolved": f"no difference shown, within ±{reach:.0%}",
    }
    idle = [
        f"{name} had {effect}" for name, effect in entry.effects.items() if has_no_effect(effect)
    ]
    return "; ".join([reasons[verdict] + (", dropped early" if entry.cut_short else ""), *idle])
