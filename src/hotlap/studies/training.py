"""A study's training, in a worker.

`train` changes its process and can crash it. Apart, it leaves no settings or memory behind for
the next step, and a crash costs one step.
"""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from hotlap.api.run import Request
from hotlap.api.training import run_train
from hotlap.machine.flags import TorchFlags
from hotlap.processes.workers import Workers
from hotlap.report.progress import Progress
from hotlap.results.training import Plan

_RELAY_SECONDS = 0.5


def train_apart(request: Request, plan: Plan, profiler: str | None) -> None:
    """Goes on from the checkpoint in the request's folder, if there is one."""
    parts = {f.name: getattr(request, f.name) for f in fields(request) if f.name != "progress"}
    with Workers([__name__]) as workers:
        news = workers.scratch / "progress.jsonl"
        with _relayed(news, request.progress):
            workers.start(math.inf, _train, TorchFlags.current(), parts, plan, profiler, news)


def _train(
    flags: TorchFlags, parts: dict[str, Any], plan: Plan, profiler: str | None, news: Path
) -> None:
    flags.install()
    run_train(Request(**parts, progress=_ToFile(news)), asdict(plan), True, profiler)


class _ToFile(Progress):
    def __init__(self, path: Path) -> None:
        super().__init__(enabled=False)
        self._path = path

    def bar(self, activity: str, done: int, total: int | None) -> None:
        self._write("bar", activity, done, total)

    def line(self, message: str) -> None:
        self._write("line", message)

    def _write(self, *call: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(call) + "\n")


@contextmanager
def _relayed(path: Path, say: Progress) -> Iterator[None]:
    """Show what `_ToFile` writes, while this thread waits for the worker."""
    done = threading.Event()

    def relay() -> None:
        with path.open() as file:
            rest, last = "", False
            while not last:
                last = done.wait(_RELAY_SECONDS)
                *lines, rest = (rest + file.read()).split("\n")
                for method, *arguments in map(json.loads, lines):
                    getattr(say, method)(*arguments)

    path.touch()
    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
