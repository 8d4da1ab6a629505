"""Which document and which files each kind of result has."""

import itertools
import re
from pathlib import Path

from hotlap import recipe
from hotlap.basics.files import replacing, write_text
from hotlap.report import comparison, csv_tables, models, profile, training, tuning
from hotlap.report.document import Chart, Document, Section
from hotlap.report.html import to_html
from hotlap.report.markdown import to_markdown
from hotlap.report.operators import operator_table
from hotlap.report.terminal import to_text
from hotlap.results.folder import write_record
from hotlap.results.schema import AnyRecord, Export, Profile, Training, Tuning

REPORT = "report.html"
SUMMARY = "summary.md"
CHARTS = "charts"
RECIPE = tuning.RECIPE
PATCH = tuning.PATCH
PLAIN_CODE = "plain_pytorch.py"
OPERATORS = "operators.txt"
_TABLES = ["variants.csv", "epochs.csv", "phases.csv", "layers.csv", "calls.csv", "operators.csv"]
_TABLES += ["nodes.csv", "models.csv", "inference.csv"]
DOCUMENT_NAMES = [REPORT, SUMMARY, CHARTS]
FILE_NAMES = [*DOCUMENT_NAMES, RECIPE, PATCH, PLAIN_CODE, OPERATORS, *_TABLES]


def document_of(record: AnyRecord) -> Document:
    if isinstance(record, Profile):
        return profile.profile_document(record)
    if isinstance(record, Training):
        return training.training_document(record)
    if isinstance(record, Export):
        return models.export_document(record)
    if isinstance(record, Tuning):
        return tuning.tuning_document(record)
    return comparison.comparison_document(record)


def write_outputs(folder: Path, record: AnyRecord) -> None:
    write_essentials(folder, record)
    write_reports(folder, record)


def write_essentials(folder: Path, record: AnyRecord) -> None:
    """What `hotlap report` doesn't write again."""
    write_record(folder, record)
    if isinstance(record, Tuning) and record.best:
        about = f"# Tuned on {record.job.data}, at batch {record.job.batch_size}.\n"
        write_text(folder / RECIPE, about + recipe.to_toml(record.best.recipe, record.job.mode))
        if record.best.code:
            write_text(folder / PLAIN_CODE, about + record.best.code)
        if record.best.patch:
            with replacing(folder / PATCH) as partial:  # as bytes, to keep the script's line ends
                partial.write_bytes(record.best.patch.diff.encode())


def write_reports(folder: Path, record: AnyRecord) -> None:
    """A run calls this often, so PNGs wait for its end."""
    write_tables(folder, record)
    write_document(folder, document_of(record), pictures=record.status != "running")


def write_tables(folder: Path, record: AnyRecord) -> None:
    # The operators never change during a run, and laying them out as text is slow.
    has_them = record.status == "running" and (folder / OPERATORS).exists()
    if isinstance(record, Profile | Training) and record.operators and not has_them:
        about = f"Per step, under torch.profiler, on {record.job.data}"
        sections = [Section("Operators", [operator_table(record.operators)])]
        write_text(
            folder / OPERATORS, to_text(Document(record.job.target, about, "", [], sections))
        )
    for name, rows in csv_tables.tables_of(record).items():
        write_text(folder / name, csv_tables.to_csv(rows, record.job.data))


def write_document(folder: Path, document: Document, pictures: bool = True) -> None:
    """The page, the summary, and with `pictures` a PNG of each chart."""
    write_text(folder / REPORT, to_html(document))
    write_text(folder / SUMMARY, to_markdown(document))
    if pictures:
        _write_pictures(folder / CHARTS, document)


def _write_pictures(folder: Path, document: Document) -> None:
    from hotlap.report.drawing.png import to_png  # no other part of a report needs Pillow

    blocks = [block for section in document.sections for block in section.blocks]
    taken: set[str] = set()
    for chart in (block for block in blocks if isinstance(block, Chart)):
        stem = re.sub(r"[^a-z0-9]+", "-", chart.name.lower()).strip("-")[:60] or "chart"
        names = (stem if n == 1 else f"{stem}-{n}" for n in itertools.count(1))
        taken.add(name := next(name for name in names if name not in taken))
        folder.mkdir(exist_ok=True)
        with replacing(folder / f"{name}.png") as partial:
            partial.write_bytes(to_png(chart, f"{document.title} · {document.subtitle}"))
