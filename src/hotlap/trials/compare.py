"""`compare`: the given variants against the baseline."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from hotlap.errors import HotlapError
from hotlap.knobs import registry
from hotlap.recipe import Recipe, Value, label
from hotlap.results.models import Inference
from hotlap.results.schema import Comparison, Sweep, Variant
from hotlap.results.training import Plan
from hotlap.targets.parcel import Parcel
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race, Rule
from hotlap.trials.rows import baseline_row
from hotlap.trials.session import ACCURACY_UNCHECKED, Session

# The sweet spot is the smallest value that gives up no more throughput than this.
_NEARLY_BEST = 0.95
_INFERENCE_BATCH_SIZES = (1, 64)
_INFERENCE_PAIRS = 2


def run_pairs(
    race: Race,
    pairs: int,
    until: float = math.inf,
    judge: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> None:
    """Measure in fresh processes, `pairs` times, or fewer if the next would end after `until`."""
    bench, last_seconds = race.bench, 0.0
    for number in range(1, pairs + 1):
        began = bench.now()
        if not any(entry.is_running for entry in race.entries):
            return
        if number > 1 and began + last_seconds > until:
            return
        say(f"Timing in turns, with fresh processes: {number} of {pairs}")
        race.run_heat(Rule(), judge=judge)
        race.close()
        last_seconds = bench.now() - began
        if number == 1:  # compiling and checking are not repeated
            last_seconds -= sum(e.opening_seconds[0] for e in race.entries if e.opening_seconds) / 2


def compare(
    session: Session[Comparison],
    variants: Sequence[Recipe],
    sweeps: Sequence[Sequence[Recipe]],
    pairs: int,
    budget: float,
    plan: Plan | None,
    against: Parcel | None = None,
) -> None:
    base = session.bench.baseline.recipe
    entries = [_entry(base, variant) for variant in variants]
    if against:
        entries.insert(0, Entry(against.spec.target, dict(base), other_target=against))
    swept = [[_entry(base, variant) for variant in sweep] for sweep in sweeps]
    listed = entries + [entry for sweep in swept for entry in sweep]
    race = session.new_race([session.bench.baseline], listed, listed=True)
    for sweep, members in zip(sweeps, swept, strict=True):
        if "batch_size" in sweep[0]:
            ascending = sorted(members, key=lambda entry: int(entry.recipe["batch_size"]))
            for smaller, larger in itertools.pairwise(ascending):
                larger.follows = smaller
    try:
        run_pairs(race, pairs, session.began + budget, judge=True, say=session.say)
        if plan:
            _train_each(
                session, [e for e in (session.bench.baseline, *listed) if e.is_running], plan
            )
            if any(registry.model_changes(entry.recipe) for entry in listed):
                _time_inference(session, [entry for entry in listed if entry.is_running], pairs)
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


def _train_each(session: Session[Comparison], entries: Sequence[Entry], plan: Plan) -> None:
    record = session.record
    record.notes = [note for note in record.notes if not note.startswith(ACCURACY_UNCHECKED)]
    record.notes.append(
        "Each was trained from the same seed, one after the other, so epoch times drift with the "
        "machine. ± is the held-out set's 95% sampling error; another seed would differ too."
    )
    for entry in entries:
        try:
            for _ in session.bench.train(entry, plan):
                score = entry.trained and entry.trained.score
                record.accuracy_checked = bool(score)
                record.metric_samples = score.samples if score else 0
                session.update()
        except Stopped as stop:
            entry.stopped = stop


def _time_inference(session: Session[Comparison], entries: Sequence[Entry], pairs: int) -> None:
    """A changed model is chosen for how it serves, so time that too. Weights don't affect it."""
    knobs = registry.all_knobs()
    for size in _INFERENCE_BATCH_SIZES:
        twins = {
            entry: Entry(
                f"{entry.name} at batch {size}",
                {k: v for k, v in entry.recipe.items() if "infer" in knobs[k].modes}
                | {"batch_size": size},
            )
            for entry in (session.bench.baseline, *entries)
        }
        baseline, *others = twins.values()
        bench = session.bench.for_inference(baseline, size)
        race = Race(bench, [baseline], others, session.rng)
        try:
            bench.begin(approximate=True, evaluation_seconds=0)
            run_pairs(race, min(pairs, _INFERENCE_PAIRS), say=session.say)
        except (HotlapError, Stopped) as error:
            session.record.notes.append(f"Inference at batch {size} was not timed: {error}")
        race.close()
        for entry, twin in twins.items():
            row = baseline_row(twin, race.heats, "infer")
            if row.seconds and not twin.stopped:
                speedup = None if twin is baseline else race.speedup(twin, baseline)
                entry.inference.append(
                    Inference(
                        batch_size=size,
                        seconds=row.seconds,
                        peak_bytes=row.peak_bytes,
                        speedup=speedup,
                    )
                )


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
