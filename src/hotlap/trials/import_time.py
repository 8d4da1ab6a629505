"""How long a fresh interpreter takes to import what a worker was forked with."""

import os
import time

_before_forking: list[float] = []


def _note() -> None:
    if not _before_forking:
        _before_forking.append(time.process_time())


def import_seconds() -> float:
    """Importing keeps one core busy, so the processor's time is the clock's on an idle machine."""
    _note()
    return _before_forking[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note)
