"""The tables that join several steps of a study."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from hotlap.recipe import label
from hotlap.report import csv_tables, text
from hotlap.report.comparison_answers import fastest
from hotlap.report.document import Block, Cell, Table
from hotlap.report.variants import TONES
from hotlap.results.schema import Comparison, Measured, Training, Variant
from hotlap.results.study import Study, StudyStep, Summary
from hotlap.results.training import Epoch, Score
from hotlap.stats.speedup import DRIFT_SPREAD, Speedup, of_separate_runs

MARK = "†"


@dataclass(frozen=True)
class _Row:
    """A training, or one row of a comparison."""

    step: StudyStep
    # Empty for a step that is one row.
    variant: str = ""
    verdict: str = ""
    seconds: float | None = None
    epoch_seconds: float | None = None
    samples_per_second: float | None = None
    # Over its own step's baseline, measured in turns.
    speedup: Speedup | None = None
    score: Score | None = None
    peak_bytes: int | None = None

    @property
    def name(self) -> str:
        return f"{self.step.name}: {self.variant}" if self.variant else self.step.name


def winners(study: Study, summary: Summary) -> Iterator[str]:
    steps = _steps_of(study, summary)
    if summary.side_by_side or (len(steps) == 1 and steps[0].run == "compare"):
        for step in steps:
            result = step.result
            if isinstance(result, Comparison) and (top := fastest(result.variants)):
                yield f"Fastest in {step.name}: {top.name}, {text.ratio(top.speedup)}."
        return
    rows = [row for step in steps for row in _rows(step)]
    best = max(rows, key=lambda row: row.samples_per_second or 0)
    if best is not rows[0] and (gain := _over_first(best, rows[0])):
        speedup = of_separate_runs(gain)
        figure = f"{text.ratio(speedup)}, allowing for drift between separate runs"
        if speedup.verdict() == "faster":
            yield f"Most samples a second: {best.name}, over {rows[0].name} by {figure}."
        else:
            yield f"No run is shown to be faster than {rows[0].name}; {best.name} has {figure}."


def _rows(step: StudyStep) -> list[_Row]:
    result = step.result
    if isinstance(result, Training) and result.epochs:
        unfinished = "" if step.status == "complete" else step.status
        return [_trained(_Row(step, verdict=unfinished), result.epochs, result.score)]
    if not isinstance(result, Comparison):
        return [_Row(step, verdict=step.status)]
    rows = [_compared(step, variant.name, variant) for variant in result.variants]
    same = {"batch_size": result.job.batch_size, **result.baseline.recipe}
    if any(variant.recipe == same for variant in result.variants):  # a sweep passes through it
        return rows
    return [_compared(step, "baseline", result.baseline), *rows]


def _compared(step: StudyStep, name: str, measured: Measured) -> _Row:
    variant = measured if isinstance(measured, Variant) else None
    row = _Row(
        step,
        name,
        verdict=variant.verdict if variant and not variant.speedup else "",
        seconds=measured.seconds,
        samples_per_second=measured.samples_per_second,
        speedup=variant.speedup if variant else None,
        peak_bytes=measured.peak_bytes,
    )
    trained = measured.trained
    if step.settings.get("train") and step.status != "complete" and not row.verdict:
        row = replace(row, verdict=step.status)
    return _trained(row, trained.epochs, trained.score) if trained else row


def _trained(row: _Row, epochs: Sequence[Epoch], score: Score | None) -> _Row:
    steady = epochs[1:] or epochs  # the first also starts up
    seconds = median(epoch.seconds for epoch in steady)
    return replace(
        row,
        epoch_seconds=seconds,
        samples_per_second=steady[0].samples / seconds,
        score=score,
        peak_bytes=max(epoch.peak_bytes for epoch in epochs),
    )


def _steps_of(study: Study, summary: Summary) -> list[StudyStep]:
    return [step for name in summary.steps for step in study.steps if step.name == name]


def _over_first(row: _Row, first: _Row) -> float | None:
    if row.samples_per_second and first.samples_per_second:
        return row.samples_per_second / first.samples_per_second
    return None


def _score(row: _Row) -> str:
    mark = f" {MARK}" if row.score and row.step.too_short_to_rank else ""
    return text.score(row.score) + mark


def _metric_header(rows: Sequence[_Row]) -> str:
    return next((row.score.name for row in rows if row.score), "metric").capitalize()


def _verdict(row: _Row) -> Cell:
    return Cell(row.verdict, TONES.get(row.verdict, "dim"))


def rows_table(study: Study, summary: Summary) -> list[Block]:
    steps = _steps_of(study, summary)
    rows = [row for step in steps for row in _rows(step)]
    in_turns = len(steps) == 1 and steps[0].run == "compare" and not rows[0].epoch_seconds

    def name(row: _Row) -> str:
        plain = row.variant if len(steps) == 1 and row.variant else row.name
        recipe = row.step.settings.get("set") if row.variant == "baseline" else None
        return f"{plain} ({label(recipe)})" if recipe else plain

    def speedup(row: _Row) -> str:
        ratio = _over_first(row, rows[0])
        if in_turns:
            return text.ratio(row.speedup)
        return text.ratio(of_separate_runs(ratio)) if ratio and row is not rows[0] else ""

    body: list[list[Cell | str]] = [
        [
            name(row),
            _verdict(row),
            text.duration(row.epoch_seconds),
            text.significant(row.samples_per_second) if row.samples_per_second else "",
            speedup(row),
            _score(row),
            text.memory(row.peak_bytes),
        ]
        for row in rows
    ]
    headers = ["Run", "Status", "Epoch", "Samples/s", "Speed-up", _metric_header(rows)]
    about = f"Speed-ups are over {'the baseline' if in_turns else 'the first row'}"
    if not in_turns:
        about += (
            ". The rows ran one after the other, so the intervals assume that the machine's "
            f"speed drifts by {DRIFT_SPREAD:.0%}"
        )
    about += ". Peak memory is that of tensors on a CUDA GPU, and of the process elsewhere."
    return [Table([*headers, "Peak memory"], "llrrrrr", body).without_empty_columns(), about]


def columns_table(study: Study, summary: Summary) -> list[Block]:
    """A row for each variant. A step that trained gives its score, and any other its time."""
    steps = _steps_of(study, summary)
    columns = [{row.variant: row for row in _rows(step) if row.variant} for step in steps]

    def header(step: StudyStep, column: dict[str, _Row]) -> str:
        metric = _metric_header(list(column.values())).lower()
        return f"{step.name}: {metric}" if step.settings.get("train") else step.name

    def cell(row: _Row | None) -> Cell | str:
        if row is None:
            return ""
        if row.verdict:
            return _verdict(row)
        if row.step.settings.get("train"):
            return _score(row)
        return f"{text.duration(row.seconds)}  {text.ratio(row.speedup)}".strip()

    names = dict.fromkeys(name for column in columns for name in column)
    body = [[name, *(cell(column.get(name)) for column in columns)] for name in names]
    headers = ["Variant", *map(header, steps, columns)]
    about = "Times are per step, with the speed-up over that column's baseline and its interval."
    table = Table(headers, "l" + "r" * len(steps), body)
    return [table, about] if body else ["None of its steps has a result."]


def csv_rows(study: Study, summary: Summary) -> list[csv_tables.Row]:
    rows = [row for step in _steps_of(study, summary) for row in _rows(step)]
    return [
        {
            "table": summary.title,
            "step": row.step.name,
            "variant": row.variant,
            "status": row.verdict,
            "seconds": row.seconds,
            "epoch_seconds": row.epoch_seconds,
            "samples_per_second": row.samples_per_second,
            "speedup_over_first": None if summary.side_by_side else _over_first(row, rows[0]),
            "speedup_in_step": row.speedup and row.speedup.value,
            "speedup_low": row.speedup and row.speedup.low,
            "speedup_high": row.speedup and row.speedup.high,
            "metric": row.score and row.score.value,
            "metric_error": row.score and row.score.error,
            "too_short_to_rank": row.score and row.step.too_short_to_rank,
            "peak_bytes": row.peak_bytes,
        }
        for row in rows
    ]
