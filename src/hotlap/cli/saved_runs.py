"""`hotlap report` and `hotlap diff`, which read saved runs and never import torch."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hotlap.basics.files import expanded, replacing, write_text
from hotlap.cli.consoles import console
from hotlap.errors import BadInput, HotlapError, missing_file, one_line
from hotlap.report import csv_tables, outputs, study, terminal
from hotlap.report.diff import diff_document
from hotlap.report.document import Document
from hotlap.report.markdown import to_markdown
from hotlap.results import folder as folders
from hotlap.results.differences import differences
from hotlap.results.schema import AnyRecord
from hotlap.results.study import Study

DIFF = "diff.json"
LAYER_CHANGES = "layer_changes.csv"


@dataclass(frozen=True)
class _Saved:
    path: Path
    content: bytes
    record: AnyRecord | Study
    document: Document


def report(arguments: Namespace) -> None:
    """The result and the recipe are left as they are: only what is drawn from them is replaced."""
    saved = _open(arguments.run)
    out = expanded(arguments.out) if arguments.out else saved.path.parent
    if arguments.markdown and not arguments.out:  # so that a read-only run can be printed
        _show(saved.document, markdown=True)
        return
    there = out / folders.RESULT
    if there.is_file() and there.read_bytes() == saved.content:
        _draw(out, saved)
    else:
        with folders.claimed(out, [*outputs.FILE_NAMES, study.TABLES]):
            with replacing(there) as partial:
                partial.write_bytes(saved.content)
            _draw(out, saved)
    _show(saved.document, arguments.markdown)
    _say_where(out, stderr=arguments.markdown)


def diff(arguments: Namespace) -> None:
    if arguments.json and arguments.markdown:
        raise BadInput("choose one of --json and --markdown")
    before, after = _open(arguments.before), _open(arguments.after)
    if isinstance(before.record, Study) or isinstance(after.record, Study):
        raise BadInput("a study holds several runs: give diff the folder of one of its steps")
    with _damage_refused(f"{before.path} or {after.path}"):
        found = differences(before.record, after.record, (arguments.before, arguments.after))
        document = diff_document(found)
    as_json = msgspec.json.format(msgspec.json.encode(found), indent=1).decode()
    out = expanded(arguments.out) if arguments.out else None
    if out:
        with folders.claimed(out, [*outputs.DOCUMENT_NAMES, DIFF, LAYER_CHANGES]):
            write_text(out / DIFF, as_json + "\n")
            if found.layers:
                rows = csv_tables.change_rows(found.layers)
                write_text(out / LAYER_CHANGES, csv_tables.to_csv(rows, found.after.data))
            outputs.write_document(out, document)
    if arguments.json:
        print(as_json)
    else:
        _show(document, arguments.markdown)
    if out:
        _say_where(out, stderr=arguments.json or arguments.markdown)


def _open(given: str) -> _Saved:
    path = expanded(given)
    if path.is_dir():
        path /= folders.RESULT
    if not path.is_file():
        raise missing_file("run", path)
    content = folders.read_result_file(path)
    with _damage_refused(str(path)):
        record = folders.from_json(content, path)
        if isinstance(record, Study):
            return _Saved(path, content, record, study.study_document(record))
        return _Saved(path, content, record, outputs.document_of(record))


@contextmanager
def _damage_refused(what: str) -> Iterator[None]:
    """Figures of the right types can still be impossible, such as a step that takes no time."""
    try:
        yield
    except HotlapError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise BadInput(f"{what} is damaged or is not a hotlap result ({one_line(error)})") from None


def _draw(folder: Path, saved: _Saved) -> None:
    if isinstance(saved.record, Study):
        study.write_study_tables(folder, saved.record)
    else:
        outputs.write_tables(folder, saved.record)
    outputs.write_document(folder, saved.document)


def _show(document: Document, markdown: bool) -> None:
    if markdown:
        print(to_markdown(document), end="")
    else:
        terminal.show(document, console())


def _say_where(folder: Path, stderr: bool) -> None:
    console(stderr).print(terminal.plain(f"Report: {folder / outputs.REPORT}"), soft_wrap=True)
