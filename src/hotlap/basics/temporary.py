"""Temporary folders. One whose process was killed goes when this user next makes one."""

import os
import platform
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX = "hotlap-"
# Its maker keeps it open and locked. Unlike a process id, that holds across containers too.
_IN_USE = ".in-use"


class TemporaryFolder:
    """It lasts until it is removed, or collected, or this process ends."""

    def __init__(self, purpose: str = "") -> None:
        _remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX + (purpose and f"{purpose}-")))
        mark = (self.path / _IN_USE).open("wb", buffering=0)
        self._finalizer = weakref.finalize(self, _remove, self.path, mark, os.getpid())
        with suppress(OSError):  # without locks or room it stays unsigned, and nobody removes it
            _lock(mark)
            mark.write(_signature())

    def remove(self) -> None:
        self._finalizer()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove(folder: Path, mark: BinaryIO, maker: int) -> None:
    mark.close()
    if os.getpid() == maker:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if _is_abandoned(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    """Raises OSError for one that is in use, or that has no mark."""
    if sys.platform != "win32" and folder.lstat().st_uid != os.getuid():
        return False
    with (folder / _IN_USE).open("r+b") as mark:
        if mark.read() != _signature():
            return False
        _lock(mark)
    if sys.platform == "win32":
        (folder / _IN_USE).unlink()  # which it refuses while the file is open
    return True


def _signature() -> bytes:
    """On a network drive, another host's locks may not be seen here."""
    return os.fsencode(f"made on {platform.node()}")


def _lock(mark: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
