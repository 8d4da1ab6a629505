"""Starting and ending worker processes: by a fork server on Linux, by spawning elsewhere."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Protocol

import psutil

from hotlap.errors import HotlapError


class Launcher(Protocol):
    def is_ready(self, wait_seconds: float) -> bool: ...

    def start(self, channel: socket.socket) -> int:
        """Start a worker that serves `channel`, in a process group of its own. Returns its id."""

    def end(self, pid: int) -> int:
        """Kill the worker and its children. Returns its exit code."""

    def close(self) -> None: ...


def new_launcher(preloaded: Sequence[str], scratch: Path) -> Launcher:
    return ForkServer(preloaded, scratch) if sys.platform == "linux" else Spawner()


class ForkServer:
    """If the server is killed, its workers die with it, and the next worker gets a new server."""

    _ready: bool

    def __init__(self, preloaded: Sequence[str], scratch: Path) -> None:
        self._arguments = f"{list(preloaded)!r}, {str(scratch)!r}"
        self._workers: set[int] = set()
        self._launch()

    def is_ready(self, wait_seconds: float) -> bool:
        if self._ready and (self._process.poll() or 0) < 0:
            self.close()
            self._launch()
        if not self._ready and self._control.poll(wait_seconds):
            self._ready = self._answer() == "ready"
        return self._ready

    def start(self, channel: socket.socket) -> int:
        with suppress(OSError):  # reading the answer reports it
            self._control.send(None)
            send_handle(self._control, channel.fileno(), self._process.pid)
        pid = int(self._answer())
        self._workers.add(pid)
        return pid

    def end(self, pid: int) -> int:
        if pid in self._workers:
            try:
                self._control.send(pid)
                self._workers.remove(pid)
                return int(self._control.recv())
            except (EOFError, OSError):
                self._workers.add(pid)
                self.close()
        return -signal.SIGKILL

    def close(self) -> None:
        self._control.close()  # the server ends its workers when it sees this
        if not self._ready:
            self._process.kill()
        if self._process.wait() < 0:  # it had no chance to, and their loader workers are left
            for pid in self._workers:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
        self._workers.clear()

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            call = f"run_fork_server({theirs.fileno()}, {self._arguments})"
            self._process = _python(call, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self._control = Connection(ours.detach())
        self._ready = False

    def _answer(self) -> Any:
        try:
            return self._control.recv()
        except (EOFError, OSError):
            raise HotlapError("the process that starts workers has died") from None


class Spawner:
    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def is_ready(self, wait_seconds: float) -> bool:
        return True

    def start(self, channel: socket.socket) -> int:
        if sys.platform == "win32":
            process = _python("run_spawned_worker(None)", stdin=subprocess.PIPE)
            assert process.stdin
            with process.stdin:
                process.stdin.write(channel.share(process.pid))
        else:
            call = f"run_spawned_worker({channel.fileno()})"
            process = _python(call, pass_fds=[channel.fileno()], stdin=subprocess.DEVNULL)
        self._processes[process.pid] = process
        return process.pid

    def end(self, pid: int) -> int:
        for member in family(pid):
            with suppress(psutil.Error):
                member.kill()
        return self._processes.pop(pid).wait()

    def close(self) -> None:
        for pid in list(self._processes):
            self.end(pid)


def family(pid: int) -> list[psutil.Process]:
    """A process and all its descendants."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _python(call: str, **options: Any) -> "subprocess.Popen[bytes]":
    """A new interpreter, outside this process group so that Ctrl-C reaches only the coordinator."""
    python = sys.executable
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        # A venv's python.exe only starts the real one, with another id. multiprocessing does this.
        if (real := getattr(sys, "_base_executable", python)) != python:
            options["env"] = {**os.environ, "__PYVENV_LAUNCHER__": python}
            python = real
    else:
        options["process_group"] = 0
    path = [str(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!r}; from hotlap.processes import server; server.{call}"
    return subprocess.Popen([python, "-c", code], stdout=subprocess.DEVNULL, **options)
