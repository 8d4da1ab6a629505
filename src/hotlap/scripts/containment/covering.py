"""Standing in for the functions that write files, wherever they are kept."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from hotlap.basics.patching import patch

Original = Callable[..., Any]

# These open their files in C++. The first is given the file first, and the others second.
ZIP_WRITER = (torch.serialization, "_open_zipfile_writer")
SCRIPT_SAVERS = [
    (owner, "save")
    for owner in (torch.jit, torch.jit.ScriptModule, torch.jit.RecursiveScriptModule)
]


def cover(functions: Iterable[tuple[object, str, Original]]) -> None:
    """For the rest of this process, each `owner.name(...)` calls `around(original, ...)`."""
    replaced: dict[int, Original] = {}
    for owner, name, around in functions:
        if original := getattr(owner, name, None):  # `os` differs between systems
            patch(ExitStack(), owner, name, around)
            replaced[id(original)] = getattr(owner, name)
    _replace_everywhere(replaced)


def _replace_everywhere(replaced: dict[int, Original]) -> None:
    """A module may have kept a function under its own name, as tarfile and NumPy do `open`."""
    spared = ("posix", "nt", "_io", f"{__package__}.shadow")
    modules = [module for name, module in sys.modules.items() if name not in spared]
    numpy_openers = getattr(sys.modules.get("numpy.lib._datasource"), "_file_openers", None)
    holders = [getattr(module, "__dict__", {}) for module in modules]
    for holder in [*holders, getattr(numpy_openers, "_file_openers", {})]:
        if isinstance(holder, dict):
            holder.update(
                {k: replaced[id(old)] for k, old in holder.items() if id(old) in replaced}
            )
