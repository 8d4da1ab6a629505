"""How long a fresh interpreter takes to import what a worker was forked with, and to exit."""

import os
import time

from hotlap.processes.preloading import own_import_seconds

# Freeing the modules at exit takes about this much of importing them, for torch and for timm.
_EXIT_SHARE = 1 / 3
_before_forking: list[float] = []


def _note() -> None:
    if not _before_forking:
        _before_forking.append(time.process_time())


def import_seconds() -> float:
    """Importing keeps one core busy, so the processor's time is the clock's on an idle machine."""
    _note()
    return _before_forking[0] - sum(own_import_seconds)


def exit_seconds() -> float:
    """A worker is killed, so its exit can't be timed."""
    return _EXIT_SHARE * import_seconds()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note)
