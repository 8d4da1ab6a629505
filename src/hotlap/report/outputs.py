"""Which document and which files each kind of result has."""

from pathlib import Path

from hotlap import recipe
from hotlap.files import write_text
from hotlap.report import comparison, csv_tables
from hotlap.report.document import Document
from hotlap.report.html import to_html
from hotlap.results.folder import write_record
from hotlap.results.schema import AnyRecord, Tuning

REPORT = "report.html"
RECIPE = "recipe.toml"
PLAIN_CODE = "plain_pytorch.py"
FILE_NAMES = [REPORT, RECIPE, PLAIN_CODE, "variants.csv"]


def document_of(record: AnyRecord) -> Document:
    if isinstance(record, Tuning):
        return comparison.tuning_document(record)
    return comparison.comparison_document(record)


def write_outputs(folder: Path, record: AnyRecord) -> None:
    write_record(folder, record)
    for name, rows in csv_tables.comparison_tables(record).items():
        write_text(folder / name, csv_tables.to_csv(rows, record.job.data))
    write_text(folder / REPORT, to_html(document_of(record)))
    if isinstance(record, Tuning) and record.best:
        about = f"# Tuned on {record.job.data}, at batch {record.job.batch_size}.\n"
        write_text(folder / RECIPE, about + recipe.to_toml(record.best.recipe, record.job.mode))
        if record.best.code:
            write_text(folder / PLAIN_CODE, about + record.best.code)
