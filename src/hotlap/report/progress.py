"""Saying what is going on, on stderr: a live line in a terminal, plain lines in a log."""

import time
from collections.abc import Callable

from rich import progress
from rich.console import Console

from hotlap.report.terminal import plain
from hotlap.report.text import printable


class Progress:
    """A context manager that gives the function to call with each new activity."""

    def __init__(self, enabled: bool = True, budget: float | None = None) -> None:
        self._console = Console(stderr=True, quiet=not enabled)
        self._began = time.monotonic()
        # Redrawn rarely: the display shares the cores with what is being timed.
        self._live = progress.Progress(
            progress.SpinnerColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn(f"of at most {budget:g} s" if budget else "", style="dim"),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (enabled and (self._console.is_terminal or self._console.is_jupyter)),
        )
        self._task = self._live.add_task("Importing PyTorch")

    def __enter__(self) -> Callable[[str], None]:
        self._live.start()
        return self._say

    def __exit__(self, *_: object) -> None:
        if not self._live.disable:
            self._live.stop()

    def _say(self, activity: str) -> None:
        if self._live.disable:
            line = f"[{time.monotonic() - self._began:4.0f} s] {activity}"
            self._console.print(plain(line), soft_wrap=True)
        else:
            self._live.update(self._task, description=printable(activity))
