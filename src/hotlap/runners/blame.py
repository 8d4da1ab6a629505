"""Saying where in a workload an error arose. Its traceback may hold only PyTorch's frames."""

import traceback
from typing import Any

from torch import nn

from hotlap.errors import HotlapError, Place, is_users_file, places_of
from hotlap.pytorch.tensors import tensors_in
from hotlap.workload import Workload

_LONGEST_SETTINGS = 80


def note_place(error: Exception, workload: Workload, part: str = "", given: Any = ()) -> None:
    """Add a note that names the layer, or else `part`, which was called with `given`."""
    if isinstance(error, HotlapError) or places_of(error):
        return
    paths = {id(module): path for path, module in workload.model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        if frame.f_code is nn.Module._call_impl.__code__:
            names = frame.f_locals
            if (path := paths.get(id(names["self"]))) is not None:
                part, given = _described(path, names["self"]), (names["args"], names["kwargs"])
    words = [f"in {part}{_shapes(given)}"] if part else []
    if workload._made_at and not any(is_users_file(each.f_code.co_filename) for each in frames):
        words.append(f"the Workload is made at {workload._made_at}")
    if words:
        error.add_note(Place("; ".join(words)))


def _described(path: str, module: nn.Module) -> str:
    kind, settings = type(module).__name__, module.extra_repr()
    if settings and "\n" not in settings and len(settings) <= _LONGEST_SETTINGS:
        kind += f"({settings})"
    return f"layer {path}, {kind}" if path else f"the model, {kind}"


def _shapes(given: Any) -> str:
    described = [
        f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        for tensor in tensors_in(given)
        if not tensor.is_nested
    ]
    return f", given {' and '.join(described[:3])}" if described else ""
