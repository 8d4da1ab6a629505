"""Files and folders that an ordinary user's overlay can't change, and copies that it can.

A user namespace knows one user and one group. Before a change, the overlay copies the file and each
folder above it, and it fails with EOVERFLOW if any of them has another owner or group.
"""

import errno
import itertools
import os
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# What every unknown user and group shows as, so to this user all files look like their own.
_NOBODY = 65534
# Every trial pays for the search, on what may be a network drive.
_MOST_ENTRIES, _MOST_ENTRIES_OF_A_FOLDER, _MOST_BYTES = 2000, 500, 2**24


def adopt_ahead(lower: Path, upper: Path, start: Path) -> None:
    """Give `upper` the folders down to `start`, and what is foreign and nearest below that.

    `start` is relative to both layers. This must be done before they are mounted.
    """
    room = _MOST_BYTES
    with suppress(OSError):
        make_folders(lower, upper, start)
    for entry in itertools.islice(_nearest_first(lower / start), _MOST_ENTRIES):
        with suppress(OSError):
            if not _may_be_foreign(status := entry.stat(follow_symlinks=False)):
                continue
            name = Path(entry.path).relative_to(lower)
            if stat.S_ISDIR(status.st_mode):
                make_folders(lower, upper, name)
            elif stat.S_ISREG(status.st_mode) and status.st_size <= room:
                room -= status.st_size * _copy_if_writable(lower, upper, name)


def is_blocked(folder: Path) -> bool:
    """In the overlay: whether nothing in this folder can be changed."""
    try:
        os.chown(folder, -1, -1)  # it changes nothing and needs no permission, but copies up
    except OSError as error:
        return error.errno == errno.EOVERFLOW
    return False


def adopt_file(path: Path, keep_content: bool) -> None:
    """In the overlay: put a copy in its place, which only needs its folder to be writable."""
    descriptor, copy = tempfile.mkstemp(dir=path.parent)
    os.close(descriptor)
    try:
        (shutil.copy2 if keep_content else shutil.copymode)(path, copy)
        Path(copy).replace(path)
    finally:
        Path(copy).unlink(missing_ok=True)


def _may_be_foreign(status: os.stat_result) -> bool:
    owners = (status.st_uid, status.st_gid)
    return owners != (os.getuid(), os.getgid()) or _NOBODY in owners


def _nearest_first(start: Path) -> Iterator[os.DirEntry[str]]:
    waiting = deque([str(start)])
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES_OF_A_FOLDER):
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def make_folders(lower: Path, upper: Path, name: Path) -> None:
    if not (upper / name).is_dir():
        make_folders(lower, upper, name.parent)
        mode = stat.S_IMODE((lower / name).stat().st_mode)
        (upper / name).mkdir()
        (upper / name).chmod(mode | stat.S_IRWXU)


def _copy_if_writable(lower: Path, upper: Path, name: Path) -> bool:
    if (upper / name).exists() or not os.access(lower / name, os.R_OK | os.W_OK):
        return False
    make_folders(lower, upper, name.parent)
    try:
        shutil.copy2(lower / name, upper / name)
    except OSError:  # half a copy would hide the whole file
        (upper / name).unlink(missing_ok=True)
        raise
    return True
