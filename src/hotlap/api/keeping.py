"""Keeping what a run has measured in its folder, however the run ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from hotlap.api import neighbours
from hotlap.api.result import Result
from hotlap.basics.pacing import Pacer
from hotlap.basics.temporary import TemporaryFolder
from hotlap.engines.runtimes import FILE_NAMES as MODEL_FILES
from hotlap.errors import HotlapError
from hotlap.processes.signals import interrupts_held
from hotlap.profiling.python_calls import CPROFILE
from hotlap.profiling.trace import TRACE
from hotlap.report import outputs
from hotlap.report.progress import Progress
from hotlap.results import folder as folders
from hotlap.results.schema import AnyRecord, Status
from hotlap.runners.ranks import Team
from hotlap.training.qat import FILES as QAT_FILES
from hotlap.training.state import CHECKPOINT, WEIGHTS

_MADE = [*MODEL_FILES.values(), "model.bin", *QAT_FILES, TRACE, CPROFILE, CHECKPOINT, WEIGHTS]


class Keeper:
    def __init__(
        self, out: Path | None, began: float, say: Progress, has_met_another: Callable[[], bool]
    ) -> None:
        self._out, self._began, self._say = out, began, say
        self._has_met_another = has_met_another
        self._record: AnyRecord | None = None
        self._is_complete = False
        self._notes: list[str] = []
        self._reports = Pacer()
        self._notice_neighbours()

    @property
    def folder(self) -> Path:
        """Where models and traces go: the run folder, or else one that the result owns."""
        return self._home if isinstance(self._home, Path) else self._home.path

    def warn(self, note: str) -> None:
        """Once on the screen, and in the record when there is one."""
        if note not in self._notes:
            self._say.warn(note)
            self._notes.append(note)

    def keep(self, record: AnyRecord) -> None:
        self._store(record)
        self._reports.maybe(self._draw)

    def finish(self, record: AnyRecord) -> Result:
        self._end(record, "complete")
        return Result(record, self._home)

    def abandon(self, status: Status) -> None:
        if self._record:
            with suppress(HotlapError):  # the first error is the one to report
                self._end(self._record, "complete" if self._is_complete else status)

    @cached_property
    def _home(self) -> Path | TemporaryFolder:
        return self._out or TemporaryFolder("result")

    def _end(self, record: AnyRecord, status: Status) -> None:
        # Another Ctrl-C may cost the reports, which can be drawn again, but never the record.
        with interrupts_held():
            record.status = status
            self._store(record)
            self._is_complete = status == "complete"
        self._draw()

    def _store(self, record: AnyRecord) -> None:
        self._record, record.elapsed_seconds = record, time.monotonic() - self._began
        self._notice_neighbours()
        # In front: the last note is the command's own word on how it ended.
        record.notes[:0] = [note for note in self._notes if note not in record.notes]
        self._write(outputs.write_essentials)

    def _draw(self) -> None:
        self._write(outputs.write_reports)

    def _write(self, write: Callable[[Path, AnyRecord], None]) -> None:
        if self._out and self._record:
            with writing_to(self._out):
                write(self._out, self._record)

    def _notice_neighbours(self) -> None:
        if self._has_met_another():
            self.warn(neighbours.NOTE)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HotlapError(
            f"can't write {error.filename or folder}: {error.strerror or error}"
        ) from None


@contextmanager
def keeping(
    out: Path | None, began: float, say: Progress, resuming: bool = False
) -> Iterator[Keeper]:
    with ExitStack() as stack:
        if out:
            stack.enter_context(folders.claimed(out, [*outputs.FILE_NAMES, *_MADE], resuming))
        leads = Team.of_this_process().leads  # ranks are one run
        has_met_another = stack.enter_context(neighbours.announced()) if leads else lambda: False
        keeper = Keeper(out, began, say, has_met_another)
        try:
            yield keeper
        except BaseException as error:
            keeper.abandon("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
