"""What `compare` and `tune` share: the baseline, and a record that is kept up to date."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hotlap.basics.pacing import Pacer
from hotlap.knobs import registry
from hotlap.recipe import Mode
from hotlap.report.text import plural
from hotlap.results.schema import Comparison, Variant, timestamp
from hotlap.trials import rows
from hotlap.trials.bench import ProcessBench
from hotlap.trials.entry import Entry
from hotlap.trials.race import Race

ACCURACY_UNCHECKED = "Accuracy was not checked"
_NOT_FINITE = "The baseline itself gives NaN, so the checks show little. Fix that first."

R = TypeVar("R", bound=Comparison)


@dataclass
class Session(Generic[R]):
    bench: ProcessBench
    record: R
    began: float
    say: Callable[[str], None]
    on_change: Callable[[R], None]
    rng: random.Random = field(default_factory=random.Random)
    races: list[Race] = field(default_factory=list)
    # Like `say`, for a line that should stay on the screen.
    announce: Callable[[str], None] = lambda _: None
    _scorings: int = 0
    _accuracy_notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._updates = Pacer(self.bench.now)

    @property
    def mode(self) -> Mode:
        return self.record.job.mode

    def new_race(self, anchor: Entry, entries: Sequence[Entry], listed: bool) -> Race:
        """The entries of a `listed` race become rows of the result."""
        race = Race(self.bench, anchor, entries, self.rng, self.update_if_due)
        if listed:
            self.races.append(race)
        return race

    def row(self, entry: Entry, race: Race) -> Variant | None:
        risk = registry.highest(self.bench.risks(entry))
        return rows.variant_row(entry, self.bench.baseline, race, self.mode, risk)

    def update_if_due(self) -> None:
        """An update goes through every replicate so far, so one for each would be quadratic."""
        self._updates.maybe(self.update)

    def update(self) -> None:
        replicates = [replicate for race in self.races for replicate in race.replicates]
        self.record.baseline = rows.baseline_row(self.bench.baseline, replicates, self.mode)
        found = (self.row(entry, race) for race in self.races for entry in race.entries)
        self.record.variants = [row for row in found if row]
        recorded = self.bench.recorded
        if recorded and not recorded.finite and _NOT_FINITE not in self.record.notes:
            self.record.notes.insert(0, _NOT_FINITE)
        if self.bench.scorings != self._scorings:
            self._note_scores()
        self.save()

    def save(self) -> None:
        self.on_change(self.record)

    def _note_scores(self) -> None:
        record, evaluation, self._scorings = self.record, self.bench.evaluation, self.bench.scorings
        record.metric_name = evaluation.name if evaluation else None
        record.metric_samples = len(evaluation.scores) if evaluation else 0
        record.accuracy_checked = self.bench.checks_accuracy
        others = [note for note in record.notes if note not in self._accuracy_notes]
        self._accuracy_notes = _accuracy_notes(self.bench)
        record.notes = [*self._accuracy_notes, *others]


def opening_fields(bench: ProcessBench) -> dict[str, Any]:
    """The fields of a record that are known once the baseline has started."""
    return {
        "started": timestamp(),
        "environment": bench.description.environment,
        "job": bench.description.job,
        "baseline": rows.baseline_row(bench.baseline, [], bench.description.job.mode),
        "tolerance": bench.tolerance,
        "notes": _notes(bench),
    }


def _accuracy_notes(bench: ProcessBench) -> list[str]:
    evaluation = bench.evaluation
    if bench.description.job.script and evaluation:
        count = f"{len(evaluation.scores):,} {evaluation.samples}"
        return [f"Approximate variants were held to {evaluation.name} on {count}."]
    if bench.description.situation.generating:
        return ["Variants were held to the baseline's texts, and not to a metric of your own."]
    if bench.description.job.script:
        return [f"{ACCURACY_UNCHECKED}: hotlap doesn't compute the script's own metric."]
    if evaluation is None:
        return [f"{ACCURACY_UNCHECKED}: there is no labelled val_data that a metric fits."]
    if not evaluation.trained:
        return [f"{ACCURACY_UNCHECKED}: the model scores no better than chance."]
    if not evaluation.complete:
        return [f"There was time to score {len(evaluation.scores):,} held-out samples only."]
    return []


def _notes(bench: ProcessBench) -> list[str]:
    notes, environment = [*bench.guesses], bench.description.environment
    if environment.threads > environment.cores:
        notes.append(
            f"The baseline uses {environment.threads} threads, but this process may use "
            f"{plural(environment.cores, 'core')}. Try threads={environment.cores}."
        )
    return notes
