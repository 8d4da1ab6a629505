"""Saying what is going on: a live line in a terminal, plain lines elsewhere."""

import time
from typing import Self

from rich import progress
from rich.console import Console

from hotlap.report.terminal import plain
from hotlap.report.text import printable

_LOGGED_BAR_SECONDS = 30


def _console(quiet: bool) -> Console:
    console = Console(stderr=True, quiet=quiet)
    if console.is_jupyter:  # where the live line needs ipywidgets, and stderr looks like an error
        return Console(quiet=quiet, force_jupyter=False, force_terminal=False)
    return console


class Progress:
    """Call it with each new activity."""

    def __init__(self, enabled: bool = True, budget: float | None = None) -> None:
        self._console = _console(quiet=not enabled)
        self._began = self._last_line = time.monotonic()
        # Redrawn rarely: the display shares the cores with what is being timed.
        self._live = progress.Progress(
            progress.TimeElapsedColumn(),
            progress.TextColumn(f"of at most {budget:g} s" if budget else "", style="dim"),
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (enabled and self._console.is_terminal),
        )
        self._task = self._live.add_task("Importing PyTorch", total=None)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._live.disable:
            self._live.stop()

    def __call__(self, activity: str) -> None:
        self.bar(activity, 0, None)

    def bar(self, activity: str, done: int, total: int | None) -> None:
        if not self._live.disable:
            self._live.tasks[0].total = total and total + 1e-9  # a finished task stops its clock
            self._live.update(self._task, description=printable(activity), completed=done)
        elif not done:
            self.line(activity)
        elif time.monotonic() - self._last_line > _LOGGED_BAR_SECONDS:
            self.line(f"{activity}: {done / total:.0%}" if total else activity)

    def warn(self, message: str) -> None:
        """Shown even where progress is not."""
        console = _console(quiet=False) if self._console.quiet else self._console
        console.print(plain(f"hotlap: warning: {message}", "yellow"), soft_wrap=True)

    def line(self, message: str) -> None:
        """A line that stays."""
        self._last_line = time.monotonic()
        self._console.print(
            plain(f"[{self._last_line - self._began:4.0f} s] {message}"), soft_wrap=True
        )
