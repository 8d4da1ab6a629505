"""Run folders: claiming one, and writing and reading its `result.json`."""

import itertools
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from hotlap.errors import BadInput, missing_file
from hotlap.files import write_text
from hotlap.results.schema import FORMAT, AnyRecord, Record

RESULT = "result.json"
_CLAIM = ".hotlap-running"


def claim(folder: Path, file_names: list[str]) -> None:
    """Make `folder` this run's, unless a run has it or it holds a file that a run would write."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [name for name in (RESULT, _CLAIM, *file_names) if (folder / name).exists()]
        if taken:
            raise BadInput(
                f"{folder} already holds {taken[0]}, and hotlap never overwrites a run. "
                "Choose another folder, or remove that file."
            )
        (folder / _CLAIM).touch(exist_ok=False)
    except OSError as error:
        raise BadInput(f"can't write to {folder}: {error.strerror}") from None


def release(folder: Path) -> None:
    """Give up the claim. A folder in which nothing was written is removed."""
    with suppress(OSError):
        (folder / _CLAIM).unlink()
        folder.rmdir()


def fresh_name(kind: str, target: str) -> Path:
    """An unused path under `runs/`."""
    slug = re.sub(r"[^\w.]+", "-", Path(target).name).strip("-")[:40]
    stem = f"{kind}-{slug}-{datetime.now():%Y%m%d-%H%M%S}"
    names = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def to_json(record: Record) -> str:
    return msgspec.json.format(msgspec.json.encode(record), indent=1).decode() + "\n"


def write_record(folder: Path, record: Record) -> None:
    write_text(folder / RESULT, to_json(record))


def read_record(folder: Path) -> AnyRecord:
    path = folder / RESULT
    if not path.is_file():
        raise missing_file("run", path if folder.is_dir() else folder)
    try:
        content = msgspec.json.decode(path.read_bytes())
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise BadInput(f"{path} has format {version}, from a newer hotlap. Upgrade to read it.")
        record: AnyRecord = msgspec.convert(content, AnyRecord)
    except (msgspec.MsgspecError, OSError) as error:
        raise BadInput(f"{path} is damaged or is not a hotlap result: {error}") from None
    return record
