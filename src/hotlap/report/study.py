"""The report of `study`: the tables that join its steps, then each step's own report."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from hotlap.basics.files import write_text
from hotlap.report import csv_tables, outputs, text
from hotlap.report.document import Block, Cell, Chart, Document, Facts, Section, Table
from hotlap.report.study_tables import MARK, columns_table, csv_rows, rows_table, winners
from hotlap.report.variants import TONES
from hotlap.results.folder import write_record
from hotlap.results.schema import AnyRecord, Comparison
from hotlap.results.study import Study, StudyStep

TABLES = "summary.csv"
_ANSWERS = 4  # more than that are no longer one answer
_TOO_SHORT = f"{MARK} marks accuracies from runs too short to rank."
# As the answers of `train`, `compare` and `export` give one, among their other percentages.
_SCORED = "accuracy( of|:)?|against|PyTorch|float|int8|onnx|openvino|tensorrt|pt2|torchscript"
_ACCURACY = re.compile(rf"({_SCORED}) \d+\.\d\d%( ± \d+\.\d\d%)?")


def write_study(folder: Path, study: Study) -> None:
    """All that comes from the study's record. Each step's folder has the step's own files."""
    write_record(folder, study)
    write_study_tables(folder, study)
    outputs.write_document(folder, study_document(study), pictures=study.status != "running")


def write_study_tables(folder: Path, study: Study) -> None:
    if rows := [row for summary in study.tables for row in csv_rows(study, summary)]:
        write_text(folder / TABLES, csv_tables.to_csv(rows, _data_names(study)))


def study_document(record: Study) -> Document:
    documents = {
        step.name: outputs.document_of(_without_chance_scores(step.result, step))
        for step in record.steps
        if step.result
    }
    joined = [
        Section(
            summary.title, (columns_table if summary.side_by_side else rows_table)(record, summary)
        )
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
    counts = [f"{len(done)} of {text.plural(len(study.steps), 'step')} finished"]
    for status in ("unavailable", "failed"):
        if count := sum(step.status == status for step in study.steps):
            counts.append(f"{count} {status}")
    found = [study.about] if study.about else []
    if study.tables:
        found += winners(study, study.tables[0])
    elif len(study.steps) == 1:
        found += [_marked_text(step, documents[step.name].answer) for step in done if step.result]
    else:
        for step in (step for step in done[:_ANSWERS] if step.result):
            answer = _marked_text(step, documents[step.name].answer)
            first = re.split(r"(?<=\.) (?=[A-Z])", answer)[0]
            found.append(f"{step.name}: {first}")
    if len(done) > 2 or len(done) < len(study.steps):
        found.append(f"{', '.join(counts)}.")
    return " ".join(found)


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
            Cell(step.status, TONES.get(step.status, "dim")),
            f"{step.result.elapsed_seconds:,.0f} s" if step.result else "",
            _marked_text(step, documents[step.name].answer)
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
    found = _marked_text(step, text.sentences(document.answer, document.explanation))
    about = [step.about, document.subtitle, found, *notes]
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


def _marked_text(step: StudyStep, words: str) -> str:
    return _ACCURACY.sub(rf"\g<0> {MARK}", words) if step.too_short_to_rank else words


def _of_step(block: Block, step: StudyStep) -> Block:
    if isinstance(block, Chart):
        marked = step.too_short_to_rank and "accuracy" in block.title.lower()
        title = block.title + (f" {MARK}" if marked else "")
        return replace(block, name=f"{step.name} {block.name}", title=title)
    return _marked(block) if step.too_short_to_rank else block


def _marked(block: Block) -> Block:
    if isinstance(block, Facts):
        marks = {True: f" {MARK}", False: ""}
        return Facts(
            [(name, fact + marks[name.startswith("accuracy")]) for name, fact in block.items]
        )
    if not isinstance(block, Table) or "Accuracy" not in block.headers:
        return block
    rows, column = block.cells(), list(block.headers).index("Accuracy")
    for row in rows:
        if row[column].text:
            row[column] = replace(row[column], text=f"{row[column].text} {MARK}")
    return replace(block, rows=rows)
