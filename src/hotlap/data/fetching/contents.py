"""The digest of a file's bytes, without reading the file again while it stays as it is."""

import hashlib
import io
import os
import time
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from hotlap.data.fetching.store import Store

LARGEST_FILE = 2**25
# A file's times are coarse, so one that changed just now could change again and keep them.
_SETTLED_NANOSECONDS = 3 * 10**9


class Content(NamedTuple):
    digest: bytes
    # One of the two is set.
    held: bytes | None = None
    path: str = ""
    # As the data set gave it; empty for bytes in memory.
    name: str = ""

    def read(self) -> bytes:
        if self.held is not None:
            return self.held
        found = Path(self.path).read_bytes()
        if digest_of(found) != self.digest:
            raise OSError(f"{self.path} changed while it was being read")
        return found


def digest_of(data: bytes) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).digest()


def content_of(source: Any, store: Store) -> Content | None:
    """Of a path or an open file. None for anything unusual, or where the store is of no use."""
    with suppress(OSError, ValueError):
        if isinstance(source, str | PurePath):
            return _of_file(source, os.fspath(source), os.stat(source), store)  # noqa: PTH116
        if type(source) is io.BytesIO and not source.tell():
            return Content(digest_of(held := source.getvalue()), held)
        if type(source) is io.BufferedReader and not source.tell():
            name = source.name if type(source.raw) is io.FileIO else None
            if isinstance(name, str):
                return _of_file(source, name, os.fstat(source.fileno()), store)
    return None


def _of_file(source: Any, name: str, status: os.stat_result, store: Store) -> Content | None:
    if not 0 < status.st_size <= LARGEST_FILE:
        return None
    path = name if name.startswith("/") else os.path.join(os.getcwd(), name)  # noqa: PTH109, PTH118
    # Unlike the time of modification, no program can set the time of change back.
    times = status.st_mtime_ns, status.st_ctime_ns
    key = digest_of(repr((path, status.st_dev, status.st_ino, status.st_size, times)).encode())
    is_settled = time.time_ns() - max(times) > _SETTLED_NANOSECONDS
    if is_settled and (digest := store.get(key)):
        return Content(digest, path=path, name=name)
    if is_settled and store.is_full:
        return None
    began = time.perf_counter_ns()
    if type(source) is io.BufferedReader:
        held = source.read()
        source.seek(0)
    else:
        held = Path(path).read_bytes()
    digest = digest_of(held)
    if is_settled:
        store.put(key, digest, time.perf_counter_ns() - began, counts=False)
    return Content(digest, held, name=name)
