"""Inside a worker: run the functions that the coordinator sends, and report how they ended."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from hotlap.errors import HotlapError, one_line, user_traceback
from hotlap.machine.memory import is_out_of_memory, shuffle_heap
from hotlap.processes.compile_cache import cache_only_finished_builds
from hotlap.processes.hangs import show_stacks_when_asked
from hotlap.processes.leftovers import leave_things_in

_PR_SET_PDEATHSIG = 1
_own_log: list[Path] = []


@dataclass(frozen=True)
class Surroundings:
    """The coordinator's view of the world, and where the worker may write."""

    cwd: str
    path: list[str]
    environ: dict[str, str]
    scratch: Path
    log: Path


@dataclass(frozen=True)
class Raised:
    """An exception, in a form that always survives the trip."""

    summary: str
    frames: str
    out_of_memory: bool
    own: HotlapError | None


def serve(connection: Connection) -> NoReturn:
    """The first function sent builds an object, and each later one is called with it."""
    try:
        _padding = shuffle_heap()
        _settle_in(connection.recv())
        held: list[Any] = []
        while True:
            function, args, kwargs = connection.recv()
            try:
                answer = function(*held, *args, **kwargs)
                if not held:
                    held, answer = [answer], None
            except BaseException as error:
                answer = Raised(
                    one_line(error),
                    user_traceback(error),
                    is_out_of_memory(error),
                    error if isinstance(error, HotlapError) else None,
                )
            connection.send(answer)
    finally:
        if os.name == "posix":
            os.killpg(0, signal.SIGKILL)  # with its loader workers
        os._exit(1)


def last_words(log: Path | None = None, count: int = 1) -> list[str]:
    """The last lines that a worker printed; by default this one."""
    with suppress(OSError, IndexError):
        return (log or _own_log[0]).read_text(errors="replace").strip().splitlines()[-count:]
    return []


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _settle_in(surroundings: Surroundings) -> None:
    end_with_parent()
    cache_only_finished_builds()
    if sys.platform == "linux":
        with suppress(OSError):  # if the kernel must kill something, let it be a trial
            Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(surroundings.cwd)
    sys.path[:] = surroundings.path
    sys.argv[1:] = []
    os.environ.clear()
    os.environ.update(surroundings.environ)
    _own_log.append(surroundings.log)
    log = os.open(surroundings.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    show_stacks_when_asked(log)
    leave_things_in(surroundings.scratch)
