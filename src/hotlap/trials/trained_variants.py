"""What `compare --epochs` adds: each variant trained, and a changed model's inference timed."""

from collections.abc import Sequence

from hotlap.errors import HotlapError
from hotlap.knobs import registry
from hotlap.results.models import Inference
from hotlap.results.schema import Comparison
from hotlap.results.training import Plan
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race, run_pairs
from hotlap.trials.rows import baseline_row
from hotlap.trials.session import ACCURACY_UNCHECKED, Session

_INFERENCE_BATCH_SIZES = (1, 64)
_INFERENCE_PAIRS = 2


def train_each(session: Session[Comparison], entries: Sequence[Entry], plan: Plan) -> None:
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
                session.update_if_due()
        except Stopped as stop:
            entry.stopped = stop
            if entry is session.bench.baseline:  # which has no row to give a reason in
                record.notes.append(f"The baseline was not trained to the end: {stop.reason}")


def time_inference(session: Session[Comparison], entries: Sequence[Entry], pairs: int) -> None:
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
        race = Race(bench, baseline, others, session.rng)
        try:
            bench.begin(approximate=True, scoring_seconds=0)
            run_pairs(race, min(pairs, _INFERENCE_PAIRS), say=session.say)
        except (HotlapError, Stopped) as error:
            session.record.notes.append(f"Inference at batch {size} was not timed: {error}")
        race.close()
        for entry, twin in twins.items():
            row = baseline_row(twin, race.replicates, "infer")
            if row.seconds and not twin.stopped:
                speedup = None if twin is baseline else race.speedup(twin)
                entry.inference.append(
                    Inference(
                        batch_size=size,
                        seconds=row.seconds,
                        peak_bytes=row.peak_bytes,
                        speedup=speedup,
                    )
                )
