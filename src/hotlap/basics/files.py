"""Writing files so that a reader never sees half of one, and reading text as editors save it."""

import codecs
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hotlap")


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. As in a shell, a `~name` that is no user's stays as it is."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        return Path(path)


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, it doesn't raise for text that is too long to be a file's name."""
    return os.path.exists(path)  # noqa: PTH110


def stamp(path: str | Path) -> bytes:
    """It changes with the file, even where `cp -p` or `tar` sets the time of modification back."""
    status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    return os.fsencode(f"{path}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends normally."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a failed write names no file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode("utf-8", "backslashreplace"))


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or failing those Windows-1252."""
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
