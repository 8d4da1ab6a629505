"""Noticing this user's other runs on this machine, which compete for what is being timed."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hotlap.basics.files import cache_folder
from hotlap.results.marks import marked

NOTE = "Another hotlap run used this machine at the same time, which can disturb both timings."
_MET = b"met"


@contextmanager
def announced() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether any other run has overlapped with this one so far."""
    own: Path | None = None

    def has_met_another() -> bool:
        with suppress(OSError):
            return own is not None and own.read_bytes() == _MET
        return False

    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):  # without a cache, or a home, nobody is noticed
            own, others = stack.enter_context(marked(cache_folder() / "running" / platform.node()))
            # The newcomer tells the others, since it may be gone again before they look.
            for mark in [own, *others] if others else []:
                with suppress(OSError), mark.open("r+b") as file:
                    file.write(_MET)
        yield has_met_another
