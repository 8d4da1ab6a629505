"""Files that say a process is at work in a folder, and mean nothing once it has ended."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PREFIX = ".hotlap-running"
_numbers = itertools.count()


@contextmanager
def marked(folder: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield this block's mark, and the other live ones. An empty folder is removed afterwards.

    It marks before it looks, so two that start together can't both miss each other.
    """
    folder.mkdir(parents=True, exist_ok=True)
    own = folder / f"{_name_of(os.getpid())}-{next(_numbers)}"
    try:
        own.write_text("\n")  # not empty, so that a full disk shows now
        others = []
        for mark in folder.glob(f"{_PREFIX}*"):
            if not _is_live(mark):
                mark.unlink(missing_ok=True)
            elif mark != own:
                others.append(mark)
        yield own, others
    finally:
        with suppress(OSError):
            own.unlink()
            folder.rmdir()


def is_in_use(folder: Path) -> bool:
    return any(map(_is_live, folder.glob(f"{_PREFIX}*")))


def _is_live(mark: Path) -> bool:
    try:
        pid = int(mark.name.removeprefix(_PREFIX).split("-")[1])
        running = psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return running and mark.name.startswith(f"{_name_of(pid)}-")
    except (ValueError, IndexError, psutil.Error):
        return False


def _name_of(pid: int) -> str:
    """With its start time, since process ids are reused."""
    return f"{_PREFIX}-{pid}-{psutil.Process(pid).create_time():.0f}"
