"""`hotlap.watch`: a profile of the caller's own loop."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from hotlap.api.commands import FEWEST_STEPS, TIMING_SECONDS
from hotlap.api.result import Result
from hotlap.basics.temporary import TemporaryFolder
from hotlap.errors import HotlapError, one_line, unknown
from hotlap.profiling.profiler import Profiler
from hotlap.recipe import MODES, Mode
from hotlap.runners.stepper import OutOfSteps
from hotlap.scripts.watching import WatchedLoop

_STEPS_NEEDED = 12


class Watch:
    """After the block it is the profile: print it, show it in a notebook, or use `result`."""

    def __init__(self, mode: Mode | None) -> None:
        self._mode = mode
        self._result: Result | None = None
        self._problem = "the `with` block has not ended yet"

    def __enter__(self) -> Self:
        self._home = TemporaryFolder("result")
        self._began = time.monotonic()
        self._profiler: Profiler | None = None
        self._loop = WatchedLoop(self._mode, self._home.path, self._drive)
        self._problem = "the loop never called a model (a torch.nn.Module that has parameters)"
        self._loop.attach()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.detach()
        if self._profiler and self._profiler.timed_steps:
            self._profiler.measure_machine()
            record = self._profiler.result("SCRIPT")
            record.status, record.elapsed_seconds = "complete", time.monotonic() - self._began
            self._result = Result(record, self._home)
        del self._loop, self._profiler  # and with them the user's models

    @property
    def result(self) -> Result:
        if self._result is None:
            raise HotlapError(f"there is no profile: {self._problem}")
        return self._result

    def to_dict(self) -> dict[str, Any]:
        return self.result.to_dict()

    def save(self, folder: Any) -> Path:
        return self.result.save(folder)

    def __str__(self) -> str:
        return str(self._result or repr(self))

    def __repr__(self) -> str:
        return repr(self._result) if self._result else f"<no profile: {self._problem}>"

    def _repr_html_(self) -> str | None:
        return self._result._repr_html_() if self._result else None

    def _drive(self) -> None:
        """A failure here must cost the profile, and never the user's loop."""
        folder = self._home.path
        profiler = self._profiler = Profiler(self._loop, {}, 0, folder)
        self._problem = f"the loop ended too soon; a profile takes about {_STEPS_NEEDED} steps"
        try:
            with suppress(OutOfSteps):
                profiler.warm_up(most_steps=1)
                profiler.count()
                profiler.capture_operators(folder)
                profiler.time_steps(None, FEWEST_STEPS, TIMING_SECONDS)
        except Exception as error:
            self._problem = f"profiling failed ({one_line(error)})"


def watch(mode: Mode | None = None) -> Watch:
    """Profile the loop inside `with hotlap.watch() as w:`. The loop itself runs as it always does.

    By default the first call of a model decides whether this is training or inference.
    """
    if mode not in (None, *MODES):
        raise unknown("mode", mode, MODES)
    return Watch(mode)
