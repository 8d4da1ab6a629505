"""A forked process shares each open file's position with its parent, until it opens it again."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_DESCRIPTORS = Path("/proc/self/fd")
LAST_STANDARD_STREAM = 2


class OpenFile(NamedTuple):
    device: int
    inode: int
    access: int
    position: int


def readable_files() -> dict[int, OpenFile]:
    """By descriptor, so those of C libraries too. Taken before the fork, while they stand still."""
    return {n: file for n, file in _files().items() if file.access & os.O_ACCMODE != os.O_WRONLY}


def reopen(files: Mapping[int, OpenFile], read_only: bool = False) -> set[int]:
    """Give these descriptors positions of their own, and return those for which that worked."""
    done = set()
    for descriptor, file in files.items():
        with suppress(OSError):
            status = os.fstat(descriptor)
            # A spawned process has other files under the same numbers.
            if (status.st_dev, status.st_ino) == (file.device, file.inode):
                access = os.O_RDONLY if read_only else file.access
                _replace(descriptor, os.open(_DESCRIPTORS / str(descriptor), access))
                os.lseek(descriptor, file.position, os.SEEK_SET)
                done.add(descriptor)
    return done


def discard_output() -> None:
    """In a forked process: nothing that it prints or logs reaches the parent's files."""
    for descriptor in {1, 2, *_files()} - readable_files().keys():
        _replace(descriptor, os.open(os.devnull, os.O_WRONLY))


def cut_connections() -> None:
    """In a forked process: using a socket of the parent's fails, instead of confusing its peer."""
    for descriptor, status in _descriptors():
        if stat.S_ISSOCK(status.st_mode):
            _replace(descriptor, os.open(os.devnull, os.O_WRONLY))


def _files() -> dict[int, OpenFile]:
    found = {}
    for descriptor, status in _descriptors():
        if stat.S_ISREG(status.st_mode):
            import fcntl  # Windows has none, nor any descriptors to list

            with suppress(OSError):  # another thread has closed it
                access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                found[descriptor] = OpenFile(status.st_dev, status.st_ino, access, position)
    return found


def _replace(descriptor: int, other: int) -> None:
    if other != descriptor:
        os.dup2(other, descriptor, inheritable=False)
        os.close(other)


def _descriptors() -> Iterator[tuple[int, os.stat_result]]:
    numbers = [int(each.name) for each in _DESCRIPTORS.iterdir()] if _DESCRIPTORS.exists() else []
    for descriptor in numbers:
        try:
            status = os.fstat(descriptor)
        except OSError:  # the listing's own
            continue
        if descriptor > LAST_STANDARD_STREAM:
            yield descriptor, status
