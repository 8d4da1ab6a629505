"""Which document and which files each kind of result has."""

from pathlib import Path

from hotlap import recipe
from hotlap.files import write_text
from hotlap.report import comparison, csv_tables, models, profile, training
from hotlap.report.document import Document, Section
from hotlap.report.html import to_html
from hotlap.report.terminal import to_text
from hotlap.results.folder import write_record
from hotlap.results.schema import AnyRecord, Export, Profile, Training, Tuning

REPORT = "report.html"
RECIPE = "recipe.toml"
PLAIN_CODE = "plain_pytorch.py"
OPERATORS = "operators.txt"
_TABLES = ["variants.csv", "epochs.csv", "phases.csv", "layers.csv", "calls.csv", "operators.csv"]
_TABLES += ["nodes.csv", "models.csv"]
FILE_NAMES = [REPORT, RECIPE, PLAIN_CODE, OPERATORS, *_TABLES]


def document_of(record: AnyRecord) -> Document:
    if isinstance(record, Profile):
        return profile.profile_document(record)
    if isinstance(record, Training):
        return training.training_document(record)
    if isinstance(record, Export):
        return models.export_document(record)
    if isinstance(record, Tuning):
        return comparison.tuning_document(record)
    return comparison.comparison_document(record)


def write_outputs(folder: Path, record: AnyRecord) -> None:
    write_record(folder, record)
    if isinstance(record, Profile | Training) and record.operators:
        about = f"Per step, under torch.profiler, on {record.job.data}"
        sections = [Section("Operators", [profile.operator_table(record.operators)])]
        write_text(
            folder / OPERATORS, to_text(Document(record.job.target, about, "", [], sections))
        )
    for name, rows in csv_tables.tables_of(record).items():
        write_text(folder / name, csv_tables.to_csv(rows, record.job.data))
    write_text(folder / REPORT, to_html(document_of(record)))
    if isinstance(record, Tuning) and record.best:
        about = f"# Tuned on {record.job.data}, at batch {record.job.batch_size}.\n"
        write_text(folder / RECIPE, about + recipe.to_toml(record.best.recipe, record.job.mode))
        if record.best.code:
            write_text(folder / PLAIN_CODE, about + record.best.code)
