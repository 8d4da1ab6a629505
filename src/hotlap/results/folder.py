"""Run folders: claiming one, and writing and reading its `result.json`."""

import itertools
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

import msgspec

from hotlap.basics import size_limits
from hotlap.basics.files import write_text
from hotlap.errors import BadInput, missing_file
from hotlap.results.marks import marked
from hotlap.results.schema import FORMAT, AnyRecord, Record
from hotlap.results.study import Study

RESULT = "result.json"


@contextmanager
def claimed(
    folder: Path, file_names: list[str], resuming: bool = False, kind: str = "train"
) -> Iterator[None]:
    """Make `folder` this run's, unless a run has it or it holds a file that a run would write.

    When `resuming`, it may hold a run of this `kind`. If nothing gets written, it is removed.
    """
    with ExitStack() as stack:
        try:
            _, others = stack.enter_context(marked(folder))
            if others:
                raise BadInput(f"another run is writing to {folder}")
            taken = [name for name in (RESULT, *file_names) if (folder / name).exists()]
            if taken and not (resuming and RESULT in taken and read_record(folder).kind == kind):
                raise BadInput(
                    f"{folder} already holds {taken[0]}, and hotlap never overwrites a run. "
                    "Choose another folder, or remove that file."
                )
            for leftover in folder.glob(".partial-*"):  # of a run that was killed
                leftover.unlink(missing_ok=True)
        except OSError as error:
            raise BadInput(f"can't write to {folder}: {error.strerror}") from None
        yield


def fresh_name(kind: str, target: str) -> Path:
    """An unused path under `runs/`. The process id keeps apart runs that start in one second."""
    slug = re.sub(r"[^\w.]+", "-", Path(target).name).strip("-")[:40]
    stem = f"{kind}-{slug}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
    names = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def to_json(record: Record | Study) -> str:
    return msgspec.json.format(msgspec.json.encode(record), indent=1).decode() + "\n"


def write_record(folder: Path, record: Record | Study) -> None:
    write_text(folder / RESULT, to_json(record))


def read_record(folder: Path) -> AnyRecord | Study:
    path = folder / RESULT
    if not path.is_file():
        raise missing_file("run", path if folder.is_dir() else folder)
    return from_json(read_result_file(path), path)


def read_result_file(path: Path) -> bytes:
    try:
        size_limits.RESULT_BYTES.check_file(path)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    return path.read_bytes()


def from_json(text: str | bytes, path: Path | str) -> AnyRecord | Study:
    try:
        content = msgspec.json.decode(
            text.removeprefix(BOM_UTF8) if isinstance(text, bytes) else text
        )
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise BadInput(f"{path} has format {version}, from a newer hotlap. Upgrade to read it.")
        record: AnyRecord | Study = msgspec.convert(content, AnyRecord | Study, str_keys=True)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is damaged or is not a hotlap result: {error}") from None
    return record
