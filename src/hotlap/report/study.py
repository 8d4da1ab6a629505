"""The report of `study`: the tables that join its steps, then each step's own report."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import msgspec

from hotlap.files import write_text
from hotlap.recipe import label
from hotlap.report import csv_tables, outputs, text
from hotlap.report.comparison_answers import fastest
from hotlap.report.document import Block, Cell, Chart, Document, Facts, Section, Table
from hotlap.results.folder import write_record
from hotlap.results.schema import AnyRecord, Comparison, Measured, Training, Variant
from hotlap.results.study import Study, StudyStep, Summary
from hotlap.results.training import Epoch, Score
from hotlap.stats.speedup import Speedup

TABLES = "summary.csv"
_MARK = "†"
_TOO_SHORT = f"{_MARK} marks accuracies from runs too short to rank."
# As the answers of `train` and `compare` give one, among their other percentages.
_ACCURACY = re.compile(r"(accuracy( of|:)?|against) \d+\.\d\d%( ± \d+\.\d\d%)?")
_TONES = {"complete": "good", "faster": "good", "failed": "bad", "slower": "bad", "rejected": "bad"}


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


def write_study(folder: Path, study: Study) -> None:
    """All that comes from the study's record. Each step's folder has the step's own files."""
    write_record(folder, study)
    write_study_tables(folder, study)
    outputs.write_document(folder, study_document(study), pictures=study.status != "running")


def write_study_tables(folder: Path, study: Study) -> None:
    if rows := [row for summary in study.tables for row in _csv_rows(study, summary)]:
        write_text(folder / TABLES, csv_tables.to_csv(rows, _data_names(study)))


def study_document(record: Study) -> Document:
    documents = {
        step.name: outputs.document_of(_without_chance_scores(step.result, step))
        for step in record.steps
        if step.result
    }
    joined = [
        Section(summary.title, (_across if summary.side_by_side else _down)(record, summary))
        for summary in record.tables
    ]
    details = [
        section
        for step in record.steps
        if step.name in documents
        for section in _step_sections(step, documents[step.name], _is_joined(step, record))
    ]
    sections = [_overview(record, documents), *joined, *details, *_files(record)]
    machine = record.environment
    about = ["quick sizes" if record.quick else "full size", _data_names(record)]
    return Document(
        title=f"hotlap study {record.name}",
        subtitle=f"{', on '.join(filter(None, about))} · {machine.device_name}",
        answer=_answer(record, documents),
        notes=_notes(record),
        sections=sections + _environment(list(documents.values())),
    )


def _data_names(study: Study) -> str:
    return "; ".join(dict.fromkeys(step.result.job.data for step in study.steps if step.result))


def _answer(study: Study, documents: dict[str, Document]) -> str:
    done = [step for step in study.steps if step.status == "complete"]
    counts = [f"{len(done)} of {len(study.steps)} steps finished"]
    for status in ("unavailable", "failed"):
        if count := sum(step.status == status for step in study.steps):
            counts.append(f"{count} {status}")
    found = [study.about] if study.about else []
    if study.tables:
        found += _winners(study, study.tables[0])
    elif len(done) <= 2:  # more answers than that are no longer one answer
        found += [_marked_answer(step, documents[step.name]) for step in done if step.result]
    if len(done) > 2 or len(done) < len(study.steps):
        found.append(f"{', '.join(counts)}.")
    return " ".join(found)


def _winners(study: Study, summary: Summary) -> Iterator[str]:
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
        yield f"Most samples a second: {best.name}, at {gain:.2f}× those of {rows[0].name}."


def _notes(study: Study) -> list[str]:
    notes = []
    if study.status in ("running", "interrupted"):
        notes.append("This study has not finished. Run it again on this folder to go on.")
    if study.quick:
        notes.append("These are the study's quick sizes. --full runs it at full size.")
    if any(step.too_short_to_rank and step.result for step in study.steps):
        notes.append(_TOO_SHORT)
    if any(step.result and step.result.job.generated_data for step in study.steps):
        notes.append(text.GENERATED_DATA)
    return notes + study.notes


def _overview(study: Study, documents: dict[str, Document]) -> Section:
    rows: list[list[Cell | str]] = [
        [
            step.name,
            Cell(step.status, _TONES.get(step.status, "dim")),
            f"{step.result.elapsed_seconds:,.0f} s" if step.result else "",
            _marked_answer(step, documents[step.name])
            if step.status == "complete" and step.result
            else step.reason.partition("\n")[0],
        ]
        for step in study.steps
    ]
    table = Table(["Step", "Status", "Took", "Outcome"], "llrl", rows).without_empty_columns()
    long_reasons = [(step.name, step.reason) for step in study.steps if "\n" in step.reason]
    return Section("Steps", [table, *([Facts(long_reasons)] if long_reasons else [])])


def _step_sections(step: StudyStep, document: Document, joined: bool) -> Iterator[Section]:
    """Where a summary table has the step's figures, only the page gives its details."""
    notes = [note for note in document.notes if note != text.GENERATED_DATA]
    about = [step.about, document.subtitle, _marked_answer(step, document), *notes]
    yield Section(step.name, [line for line in about if line], "html" if joined else None)
    for section in document.sections:
        if section.title != "Environment" and not (joined and section.only == "terminal"):
            blocks = [_of_step(block, step) for block in section.blocks]
            title, only = f"{step.name}: {section.title}", "html" if joined else section.only
            yield Section(title, blocks, only)


def _is_joined(step: StudyStep, study: Study) -> bool:
    return any(step.name in summary.steps for summary in study.tables)


def _environment(documents: Sequence[Document]) -> list[Section]:
    """Once: the rest of it is in each step's own report."""
    sections = [each for document in documents for each in document.sections]
    blocks = [block for each in sections if each.title == "Environment" for block in each.blocks]
    facts = [item for block in blocks if isinstance(block, Facts) for item in block.items]
    shared = [item for item in facts if item[0] in ("Machine", "Memory", "Device", "Software")]
    return [Section("Environment", [Facts(list(dict.fromkeys(shared)))], "html")] if shared else []


def _files(study: Study) -> list[Section]:
    def names(result: AnyRecord) -> list[str]:
        operators = [outputs.OPERATORS] if getattr(result, "operators", None) else []
        return [*result.made_files(), *operators, *csv_tables.tables_of(result), outputs.REPORT]

    found = [(f"{s.folder}/", ", ".join(names(s.result))) for s in study.steps if s.result]
    return [Section("Files", [Facts(found)])] if found else []


def _without_chance_scores(result: AnyRecord, step: StudyStep) -> AnyRecord:
    """The accuracy of an untrained model would be misread beside those of the trained ones."""
    has_weights = step.settings.keys() & {"weights", "weights_from"}
    if not isinstance(result, Comparison) or result.accuracy_checked or has_weights:
        return result
    return msgspec.structs.replace(
        result,
        baseline=msgspec.structs.replace(result.baseline, metric=None),
        variants=[msgspec.structs.replace(row, metric=None) for row in result.variants],
    )


def _marked_answer(step: StudyStep, document: Document) -> str:
    return (
        _ACCURACY.sub(rf"\g<0> {_MARK}", document.answer)
        if step.too_short_to_rank
        else document.answer
    )


def _of_step(block: Block, step: StudyStep) -> Block:
    if isinstance(block, Chart):
        marked = step.too_short_to_rank and "accuracy" in block.title.lower()
        title = block.title + (f" {_MARK}" if marked else "")
        return replace(block, name=f"{step.name} {block.name}", title=title)
    return _marked(block) if step.too_short_to_rank else block


def _marked(block: Block) -> Block:
    if not isinstance(block, Table) or "Accuracy" not in block.headers:
        return block
    rows, column = block.cells(), list(block.headers).index("Accuracy")
    for row in rows:
        if row[column].text:
            row[column] = replace(row[column], text=f"{row[column].text} {_MARK}")
    return replace(block, rows=rows)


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
    mark = f" {_MARK}" if row.score and row.step.too_short_to_rank else ""
    return text.score(row.score) + mark


def _metric_header(rows: Sequence[_Row]) -> str:
    return next((row.score.name for row in rows if row.score), "metric").capitalize()


def _verdict(row: _Row) -> Cell:
    return Cell(row.verdict, _TONES.get(row.verdict, "dim"))


def _down(study: Study, summary: Summary) -> list[Block]:
    steps = _steps_of(study, summary)
    rows = [row for step in steps for row in _rows(step)]
    in_turns = len(steps) == 1 and rows[0].variant == "baseline" and not rows[0].epoch_seconds

    def name(row: _Row) -> str:
        plain = row.variant if len(steps) == 1 and row.variant else row.name
        recipe = row.step.settings.get("set") if row.variant == "baseline" else None
        return f"{plain} ({label(recipe)})" if recipe else plain

    def speedup(row: _Row) -> str:
        ratio = _over_first(row, rows[0])
        return text.ratio(row.speedup) if in_turns else f"{ratio:.2f}×" if ratio else ""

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
    about = "Speed-ups are over the first row"
    if not in_turns:
        about += ". The rows ran one after the other, so they drift with the machine"
    about += ". Peak memory is that of tensors on a CUDA GPU, and of the process elsewhere."
    return [Table([*headers, "Peak memory"], "llrrrrr", body).without_empty_columns(), about]


def _across(study: Study, summary: Summary) -> list[Block]:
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


def _csv_rows(study: Study, summary: Summary) -> list[csv_tables.Row]:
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
