"""Why work can't be replayed, and the line that is the cause."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from hotlap.errors import one_line
from hotlap.machine.memory import is_out_of_memory
from hotlap.pytorch.places import Place

WAITS = "waits for the GPU"
_TOOLS = frozenset({"torch", "triton", "numpy", *sys.stdlib_module_names})
# hotlap's wrappers around the work. What they keep is bookkeeping, and changes no result.
_WRAPPERS = tuple(
    f"hotlap.{part}" for part in ("generation", "graphs", "knobs", "runners", "scripts")
)


class Blocked(Exception):
    """A graph would not do what the code does. The message says why."""


def is_tool(module: object) -> bool:
    """Whether the module of this name is part of PyTorch or Python, as opposed to the job."""
    return str(module).partition(".")[0] in _TOOLS


def is_wrapper(module: object) -> bool:
    return str(module).startswith(_WRAPPERS)


def blaming(frames: Iterable[tuple[FrameType, int]], deed: str) -> str:
    """The innermost line of the job, or else of PyTorch. `frames` begins with the innermost."""
    ours, theirs = list[Place](), list[Place]()
    for frame, line in frames:
        module = str(frame.f_globals.get("__name__"))
        if module == "hotlap.graphs.replayer":  # what is beyond only called the work
            break
        if not module.startswith("hotlap."):
            place = Place.at(frame.f_code.co_filename, line)
            (theirs if is_tool(module) else ours).append(place)
    return f"{next(iter(ours + theirs), 'the step')} {deed}"


def failure(error: Exception) -> str:
    if isinstance(error, Blocked):
        return str(error)
    if is_out_of_memory(error):
        return "the GPU has no room for a graph's memory beside that of an ordinary step"
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    if "synchronizing CUDA operation" in str(error):
        return blaming(frames, f"{WAITS}, or copies to it from the CPU")
    return blaming(frames, f"can't be captured: {one_line(error)}")
