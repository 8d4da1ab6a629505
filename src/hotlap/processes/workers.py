"""The coordinator's side of its workers. A worker runs only while a call to it is in progress."""

import itertools
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import psutil

from hotlap.basics.temporary import TemporaryFolder
from hotlap.errors import HotlapError
from hotlap.machine import limits
from hotlap.machine.disk import full_scratch
from hotlap.processes import hangs, launchers
from hotlap.processes.child import Raised, Surroundings, last_words

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# What the commands run in workers, for the fork server to import once.
WORKER_MODULES = [
    "hotlap.trials.verification",
    "hotlap.profiling.profiler",
    "hotlap.api.exporting",
    "hotlap.scripts.probe",
]
_POLL_SECONDS = 0.05
# A worker that does nothing at all is first reported, and then taken for hung.
_STILL_REPORTED_SECONDS, _STILL_HUNG_SECONDS = 15.0, 120.0
# When the run ends in a call that has lasted this long, it says where the worker was.
_LONG_CALL_SECONDS = 3.0
# Left free for the rest of the machine, and for what a worker allocates between two polls.
_MEMORY_RESERVE = 512 * 2**20


class WorkerFailed(HotlapError):
    """The worker raised, died, hung or ran out of memory."""

    def __init__(self, reason: str, frames: str = "", out_of_memory: bool = False) -> None:
        super().__init__(f"{reason}\n\n{frames}" if frames else reason)
        self.reason, self.frames, self.out_of_memory = reason, frames, out_of_memory

    @property
    def placed_reason(self) -> str:
        """In one line, with the innermost of the user's frames."""
        places = [line.strip() for line in self.frames.splitlines() if line.startswith('  File "')]
        return self.reason + (f" ({places[-1]})" if places and not self.out_of_memory else "")


class OutOfTime(Exception):
    """The run's deadline passed. The worker that was running has been ended."""

    # Where it was in the user's code, and for how long it had done nothing.
    frames, still_seconds = "", 0.0


class Workers:
    """All the workers of one run, with their scratch folder, deadline and memory limit."""

    def __init__(self, preloaded: Sequence[str] = (), max_memory: int | None = None) -> None:
        self.deadline = math.inf
        self.warn: Callable[[str], None] = lambda _: None
        # Not where the user has set a limit, nor where ranks wait for each other.
        self.stillness_is_a_hang = False
        self.live: list[Worker[Any]] = []
        self._max_memory = max_memory
        self._reserve = min(_MEMORY_RESERVE, limits.free_memory() // 8)
        self._numbers = itertools.count()
        self._folder = TemporaryFolder()
        self.scratch = self._folder.path
        self.launcher = launchers.new_launcher(preloaded, self.scratch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.launcher.close()
        for worker in self.live:
            worker.connection.close()
        self._folder.remove()

    def start(
        self, timeout: float, build: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> "Worker[T]":
        """A new worker, holding what `build` returns there."""
        while not self.launcher.is_ready(_POLL_SECONDS):
            if time.monotonic() > self.deadline:
                raise OutOfTime
        ours, theirs = socket.socketpair()
        with theirs:
            pid = self.launcher.start(theirs)
        log = self.scratch / f"worker-{next(self._numbers)}.log"
        worker: Worker[T] = Worker(self, pid, Connection(ours.detach()), log)
        self.live.append(worker)
        path = [str(entry) for entry in sys.path]
        worker.connection.send(
            Surroundings(str(Path.cwd()), path, dict(os.environ), self.scratch, log)
        )
        try:
            worker.request(timeout, (build, args, kwargs))
        except HotlapError:
            worker.close()
            raise
        return worker

    def once(
        self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """What `function` returns in a worker of its own."""
        worker = self.start(timeout, function, *args, **kwargs)
        try:
            return worker.call(timeout, _itself)
        finally:
            worker.close()

    def spare_memory(self) -> int:
        """How much more the workers may take."""
        spare = limits.free_memory() - self._reserve
        if self._max_memory is not None:
            spare = min(spare, self._max_memory - sum(worker.held_bytes() for worker in self.live))
        return spare


class Worker(Generic[T]):
    def __init__(self, workers: Workers, pid: int, connection: Connection, log: Path) -> None:
        self.pid, self.connection = pid, connection
        self._workers, self._log = workers, log
        self._is_suspended = False
        self._held_while_suspended: int | None = None

    @property
    def is_open(self) -> bool:
        return self in self._workers.live

    def is_alive(self) -> bool:
        try:
            return self.is_open and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def call(
        self,
        timeout: float,
        function: Callable[Concatenate[T, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Resume the worker, run `function` on what it holds, and suspend it again."""
        answer: R = self.request(timeout, (function, args, kwargs))
        return answer

    def request(self, timeout: float, message: tuple[Any, ...]) -> Any:
        try:
            self._set_running(True)
            self.connection.send(message)
            self._wait(timeout)
            answer = self.connection.recv()
            self._set_running(False)
        except (EOFError, OSError):
            raise self._death() from None
        if not isinstance(answer, Raised):
            return answer
        if answer.own is not None and not answer.out_of_memory:
            answer.own.args = (self._explained(str(answer.own)),)
            raise answer.own
        raise WorkerFailed(self._explained(answer.summary), answer.frames, answer.out_of_memory)

    def close(self) -> int | None:
        if not self.is_open:
            return None
        self._workers.live.remove(self)
        code = self._workers.launcher.end(self.pid)
        self.connection.close()
        return code

    def held_bytes(self) -> int:
        # Finding a family reads every process, and each poll asks for every worker's.
        if self._held_while_suspended is not None:
            return self._held_while_suspended
        total = 0
        for member in launchers.family(self.pid):
            with suppress(psutil.Error):
                info = member.memory_info()
                total += info.rss - getattr(info, "shared", 0)
        if self._is_suspended:
            self._held_while_suspended = total
        return total

    def _wait(self, timeout: float) -> None:
        began = time.monotonic()
        try:
            self._watch(began, timeout)
        except KeyboardInterrupt:
            if time.monotonic() - began > _LONG_CALL_SECONDS and (frames := self._users_frames()):
                self._workers.warn(f"the job was at:\n{frames}")
            raise

    def _watch(self, began: float, timeout: float) -> None:
        workers, still, reported = self._workers, hangs.Stillness(self.pid), False
        while not self.connection.poll(_POLL_SECONDS):
            # Loader workers inherit the connection, so a crash doesn't always close it.
            if not self.is_alive():
                raise EOFError
            if workers.spare_memory() < 0:
                self.close()
                raise WorkerFailed("stopped before it took all the free memory", out_of_memory=True)
            still.look()
            now, is_late = time.monotonic(), time.monotonic() > workers.deadline
            is_stuck = workers.stillness_is_a_hang and still.seconds > _STILL_REPORTED_SECONDS
            if is_stuck and (is_late or still.seconds > _STILL_HUNG_SECONDS):
                raise self._hung(f"it did nothing for {still.seconds:.0f} s")
            if is_late:
                late = OutOfTime()
                if now - began > _LONG_CALL_SECONDS:
                    late.frames, late.still_seconds = self._users_frames(), still.seconds
                self.close()
                raise late
            if now - began > timeout:
                raise self._hung(f"no answer in {timeout:.0f} s")
            if is_stuck and not reported:
                reported, frames = True, self._users_frames()
                still.overlook_writes()
                place = f", at:\n{frames}" if frames else ""
                workers.warn(f"the job has done nothing for {still.seconds:.0f} s{place}")

    def _hung(self, why: str) -> WorkerFailed:
        frames = self._users_frames()
        self.close()
        return WorkerFailed(f"hung: {why} (--timeout sets the limit)", frames)

    def _users_frames(self) -> str:
        return hangs.users_frames(self.pid, self._log)

    def _set_running(self, running: bool) -> None:
        self._is_suspended, self._held_while_suspended = not running, None
        if sys.platform != "win32":
            os.killpg(self.pid, signal.SIGCONT if running else signal.SIGSTOP)
            return
        for member in launchers.family(self.pid):
            with suppress(psutil.Error):
                member.resume() if running else member.suspend()

    def _death(self) -> WorkerFailed:
        code = self.close()
        how = f"exit code {code}"
        if code is not None and code < 0:
            how = signal.strsignal(-code) or f"signal {-code}"
        killed = code in (-9, -15)  # how the kernel and earlyoom end a process for lack of memory
        how += ", as when memory runs out" if killed else ""
        reason = ": ".join([f"the process died ({how})", *last_words(self._log)])
        return WorkerFailed(self._explained(reason), "", killed)

    def _explained(self, reason: str) -> str:
        advice = full_scratch(self._workers.scratch, reason)
        return f"{reason.rstrip('.')}. {advice}" if advice else reason


def _itself(held: T) -> T:
    return held
