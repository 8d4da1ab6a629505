"""Telling when a worker has hung, and at which of the user's lines."""

import faulthandler
import itertools
import os
import re
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from hotlap.errors import is_users_file
from hotlap.processes.launchers import family

# For a call whose length can't be guessed yet, such as a job's first step.
FIRST_CALL_SECONDS = 900.0
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 30.0, 30
# Polling a queue or a file takes less CPU time than this share, or a few of the clock's ticks.
_IDLE_SHARE, _IDLE_CPU_SECONDS = 0.01, 0.05
_LOOK_SECONDS, _DUMP_SECONDS, _MOST_ASKED = 1.0, 0.1, 5
# Where a process begins. A fork's stack goes on from its parent's.
_STARTS = ("multiprocessing/popen_fork.py", "hotlap/processes/server.py")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def patience(expected_seconds: float, is_script: bool = False) -> float:
    """How long to wait for a call. In a script, any step may be followed by a long validation."""
    return _PATIENCE_SECONDS + _PATIENCE_FACTOR * expected_seconds + FIRST_CALL_SECONDS * is_script


def show_stacks_when_asked(descriptor: int) -> None:
    """In a worker, and its forks. It works inside C code too, where Python's handlers wait."""
    if sys.platform != "win32":
        # Scripts take SIGUSR1 and SIGUSR2 for their schedulers. This one harms no other program.
        faulthandler.register(signal.SIGURG, descriptor)


def users_frames(pid: int, log: Path) -> str:
    """Where the worker is in the user's code, and where its loader's workers are."""
    found: list[str] = []
    for member in family(pid)[:_MOST_ASKED] if sys.platform != "win32" else []:
        with suppress(OSError):
            known = log.stat().st_size
            os.kill(member.pid, signal.SIGURG)
            time.sleep(_DUMP_SECONDS)
            with log.open("rb") as file:
                file.seek(known)
                found.append(_users_part(file.read().decode(errors="replace")))
    return "\n".join(dict.fromkeys(filter(None, found)))


def _users_part(dump: str) -> str:
    """Of the main thread's stack, which comes last; or else of another's."""
    for thread in reversed(dump.split("\n\n")):
        frames = [
            traceback.FrameSummary(_unescaped(file), int(line), _unescaped(function))
            for file, line, function in _FRAME.findall(thread)
        ]
        own = itertools.takewhile(lambda frame: not frame.filename.endswith(_STARTS), frames)
        if users := [frame for frame in own if is_users_file(frame.filename)]:
            return "".join(traceback.format_list(users[::-1])).rstrip()
    return ""


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[code.lastindex or 0], 16)), text)


class Stillness:
    """For how long a worker and its children have neither computed, nor read or written."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._since = self._looked = time.monotonic()
        self._cpu_seconds, self._bytes = 0.0, -1

    @property
    def seconds(self) -> float:
        return self._looked - self._since

    def look(self) -> None:
        if (now := time.monotonic()) - self._looked < _LOOK_SECONDS:
            return
        self._looked, (cpu_seconds, moved) = now, self._work()
        allowed = _IDLE_CPU_SECONDS + _IDLE_SHARE * self.seconds
        has_worked = moved != self._bytes or abs(cpu_seconds - self._cpu_seconds) > allowed
        if has_worked or self._awaits_its_turn():
            self._since, self._cpu_seconds, self._bytes = now, cpu_seconds, moved

    def overlook_writes(self) -> None:
        """Such as those of its stacks."""
        self._bytes = self._work()[1]

    def _awaits_its_turn(self) -> bool:
        """For a core or a disk, which on a crowded machine can take long."""
        with suppress(psutil.Error):  # other systems call any live process running
            waiting = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            return psutil.LINUX and any(each.status() in waiting for each in family(self._pid))
        return False

    def _work(self) -> tuple[float, int]:
        cpu_seconds, moved = 0.0, 0
        for member in family(self._pid):
            with suppress(psutil.Error, AttributeError):  # macOS counts no reads and writes
                cpu_seconds += sum(member.cpu_times()[:4])
                counts = member.io_counters()
                moved += getattr(counts, "read_chars", counts.read_bytes)
                moved += getattr(counts, "write_chars", counts.write_bytes)
        return cpu_seconds, moved
