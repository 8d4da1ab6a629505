"""`compare`: the given variants against the baseline."""

import itertools
from collections.abc import Mapping, Sequence

from hotlap.knobs import registry
from hotlap.recipe import Recipe, Value, label
from hotlap.results.schema import Comparison, Sweep, Variant
from hotlap.results.training import Plan
from hotlap.targets.packing import PackedJob
from hotlap.trials.entry import Entry
from hotlap.trials.race import run_pairs
from hotlap.trials.session import Session
from hotlap.trials.trained_variants import time_inference, train_each

# The sweet spot is the smallest value that gives up no more throughput than this.
_NEARLY_BEST = 0.95


def compare(
    session: Session[Comparison],
    variants: Sequence[Recipe],
    sweeps: Sequence[Sequence[Recipe]],
    pairs: int,
    budget: float,
    plan: Plan | None,
    against: PackedJob | None = None,
) -> None:
    base = session.bench.baseline.recipe
    entries = [_entry(base, variant) for variant in variants]
    if against:
        entries.insert(0, Entry(against.spec.target, dict(base), other_target=against))
    swept = [[_entry(base, variant) for variant in sweep] for sweep in sweeps]
    listed = entries + [entry for sweep in swept for entry in sweep]
    race = session.new_race(session.bench.baseline, listed, listed=True)
    for sweep, members in zip(sweeps, swept, strict=True):
        if "batch_size" in sweep[0]:
            ascending = sorted(members, key=lambda entry: int(entry.recipe["batch_size"]))
            for smaller, larger in itertools.pairwise(ascending):
                larger.follows = smaller
    try:
        run_pairs(race, pairs, session.began + budget, judge=True, say=session.say)
        race.close()
        if any(registry.fills_cache(entry.recipe) for entry in listed):
            session.bench.time_validation([entry for entry in listed if entry.is_running])
        if not session.record.job.script:
            session.bench.score_baseline()
        session.update()
        if plan:
            train_each(
                session, [e for e in (session.bench.baseline, *listed) if e.is_running], plan
            )
            if any(registry.model_changes(entry.recipe) for entry in listed):
                time_inference(session, [entry for entry in listed if entry.is_running], pairs)
    finally:
        for sweep, members in zip(sweeps, swept, strict=True):
            found = [row for entry in members if (row := session.row(entry, race))]
            session.record.sweeps.append(summarize_sweep(next(iter(sweep[0])), found))
        session.update()
        if gate := session.record.gate:
            gate.tripped = any(_trips(row, gate.fail_above) for row in session.record.variants)


def _trips(row: Variant, fail_above: float) -> bool:
    """The whole interval must be beyond the limit. What can't run at all trips it too."""
    if row.speedup is None:
        return row.verdict != "unavailable"
    return row.verdict == "slower" and row.speedup.high < 1 / (1 + fail_above)


def summarize_sweep(knob: str, rows: Sequence[Variant]) -> Sweep:
    sweep = Sweep(knob=knob, variants=[row.name for row in rows])
    numeric = all(isinstance(row.recipe[knob], int) for row in rows)
    if numeric:
        rows = sorted(rows, key=lambda row: int(row.recipe[knob]))
    if speeds := [(row.recipe[knob], row.speedup.value) for row in rows if row.speedup]:
        enough = max(speed for _, speed in speeds) * (_NEARLY_BEST if numeric else 1)
        sweep.sweet_spot = next(value for value, speed in speeds if speed >= enough)
    if numeric and rows and rows[-1].speedup is None:
        last_timed = max((i for i, row in enumerate(rows) if row.speedup), default=-1)
        sweep.stopped = f"{rows[last_timed + 1].name}: {rows[last_timed + 1].reason}"
    return sweep


def _entry(base: Mapping[str, Value], variant: Recipe) -> Entry:
    name = str(variant.file) if variant.file else label(variant)
    return Entry(name, {**base, **variant})
