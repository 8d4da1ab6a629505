"""Files that a process shares with its loaders' workers. They have no name, so none outlives it."""

import mmap
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

_COUNTS = 8
_MESSAGE_BYTES = 512


class SharedFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def in_memory(cls) -> "SharedFile":
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("hotlap"))
        return cls.on_disk(None)

    @classmethod
    def on_disk(cls, folder: Path | None) -> "SharedFile":
        with tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self.descriptor),)


def _received(handle: Any) -> SharedFile:
    return SharedFile(handle.detach())


def is_for_a_worker() -> bool:
    """While pickling: whether the copy goes to a process that is being started."""
    return os.name == "posix" and context.get_spawning_popen() is not None


class Numbers:
    """Whole numbers of 64 bits, all 0 at first. Any copy but a worker's starts afresh."""

    def __init__(self, count: int, file: SharedFile | None = None) -> None:
        self._count, self.file = count, file or SharedFile.in_memory()
        if file is None:
            os.ftruncate(self.file.descriptor, 8 * count)
        self.bytes = mmap.mmap(self.file.descriptor, 8 * count)
        self.values = memoryview(self.bytes).cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbers, (self._count, self.file if is_for_a_worker() else None)


class Tally:
    """Rough counts of what all processes did, and the first reason for which one gave way."""

    def __init__(self, say: Callable[[str], None] = lambda message: None) -> None:
        self._say: Callable[[str], None] | None = say
        self._counts, self._message = Numbers(_COUNTS), Numbers(_MESSAGE_BYTES // 8)

    def add(self, which: int, amount: int = 1) -> None:
        self._counts.values[which] += amount

    def __getitem__(self, which: int) -> int:
        return self._counts.values[which]

    @property
    def problem(self) -> str:
        message = self._message
        return message.bytes[:].rstrip(b"\0").decode(errors="ignore") if message.values[0] else ""

    def give_way(self, reason: str) -> None:
        if not self.problem:
            self._message.bytes[:] = reason.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
            if self._say:
                self._say(reason)
            else:
                warnings.warn(f"hotlap: {reason}", stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_say": None}
