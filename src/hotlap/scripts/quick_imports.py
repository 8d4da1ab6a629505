"""Sparing the garbage collector its passes over libraries that are still being imported.

Importing torch makes hundreds of thousands of lasting objects, and the collector goes over them all
each time they have grown by a quarter. Here they go straight to its oldest generation. Young
garbage is collected as ever, and the rest by the job's next full collection.
"""

import gc
import sys
from collections.abc import Callable
from types import FrameType


def hasten_imports(is_over: Callable[[], bool]) -> None:
    has_ended = False

    def after_collecting(phase: str, _: object) -> None:
        nonlocal has_ended
        if phase != "stop":
            return
        # Unfreezing would undo the script's own `gc.freeze()`.
        if has_ended := has_ended or is_over() or gc.get_freeze_count() > 0:
            if gc.callbacks[-1] is after_collecting:  # or the next one would miss its turn
                gc.callbacks.pop()
        elif _is_importing_a_library(sys._getframe()):
            gc.freeze()
            gc.unfreeze()

    gc.callbacks.append(after_collecting)


def _is_importing_a_library(frame: FrameType | None) -> bool:
    """A module of the user's may run the whole job as it is imported."""
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return False
    return "-packages" in frame.f_code.co_filename
