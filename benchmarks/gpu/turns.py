"""Timing scripts from outside, in turns, by when their lines arrive."""

import os
import random
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

_LINE = re.compile(r"step (\d+) \w+ (\S+)")
_WARM_LINES = 2
_TURN_SECONDS = 30
_SETTLING_SECONDS = 0.05  # for a stopped script's last kernels, and a line that was on its way


class Line(NamedTuple):
    moment: float
    step: int
    value: float


class Script:
    """A process group that is suspended once it is warm, and between its turns."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self.failure: str | None = None
        self._log, self._began = log, time.perf_counter()
        self._lines: list[Line] = []
        self._seconds: list[float] = []
        self._stop_at, self._stopped, self._ended = _WARM_LINES, threading.Event(), False
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
                process_group=0,
            )
        threading.Thread(target=self._read, daemon=True).start()

    def is_running(self) -> bool:
        return not self._stopped.is_set() and self._process.poll() is None

    def wait_until_warm(self, patience: float) -> None:
        """`patience` counts from its start."""
        self._wait(self._began + patience, f"not ready in {patience:.0f} s")

    def take_turn(self) -> None:
        """The first line isn't timed: it has the waking up, and the prefetched batches."""
        time.sleep(_SETTLING_SECONDS)
        self._stop_at = len(self._lines) + 2
        self._stopped.clear()
        self._signal(signal.SIGCONT)
        self._wait(time.perf_counter() + _TURN_SECONDS, "hung")
        if not self.failure:
            first, second = self._lines[self._stop_at - 2 : self._stop_at]
            self._seconds.append((second.moment - first.moment) / (second.step - first.step))

    def measured(self) -> dict[str, Any]:
        said = self._log.read_text(errors="replace").splitlines()
        facts = {"command": self._process.args, "stderr": said[-30:]}
        if self.failure:
            return facts | {"failure": self.failure}
        return facts | {
            "seconds": self._seconds,
            "startup": self._lines[_WARM_LINES - 1].moment - self._began,
            "lines": [[line.step, line.value] for line in self._lines],
        }

    def close(self) -> None:
        if not self._ended:  # later its id may be another group's
            self._ended = True
            self._signal(signal.SIGKILL)
            self._process.wait()

    def _wait(self, deadline: float, lateness: str) -> None:
        while self.is_running() and time.perf_counter() < deadline:
            self._stopped.wait(0.2)
        if not self._stopped.is_set():
            code = self._process.poll()
            self.failure = lateness if code is None else f"ended with code {code}"
            self.close()

    def _read(self) -> None:
        with self._process.stdout as output:
            for text in output:
                moment = time.perf_counter()
                if found := _LINE.fullmatch(text.strip()):  # a library may print too
                    self._lines.append(Line(moment, int(found[1]), float(found[2])))
                    if len(self._lines) == self._stop_at:
                        self._signal(signal.SIGSTOP)
                        self._stopped.set()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def take_turns(
    commands: Mapping[str, Sequence[str]], logs: Path, rounds: int, patience: float
) -> dict[str, dict[str, Any]]:
    """For each command by name: its seconds a step in each round, or else why it has none."""
    with ExitStack() as stack:
        scripts = {}
        for name, command in commands.items():
            scripts[name] = Script(command, logs / f"{name}.log")
            stack.callback(scripts[name].close)
        for script in scripts.values():
            script.wait_until_warm(patience)
        for _ in range(rounds):
            working = [script for script in scripts.values() if not script.failure]
            for script in random.sample(working, len(working)):
                script.take_turn()
        return {name: script.measured() for name, script in scripts.items()}
