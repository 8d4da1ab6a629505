"""Find out where a PyTorch job spends its time, make it faster, and prove it.

The names below are the public interface. Every submodule but `nn` is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap.errors import BadInput, HotlapError
from hotlap.version import __version__

if TYPE_CHECKING:
    from hotlap import nn
    from hotlap.api import (
        Applied,
        Result,
        apply,
        compare,
        export,
        load,
        load_workload,
        profile,
        train,
        tune,
        use,
        watch,
    )
    from hotlap.workload import Workload

__all__ = [
    "Applied",
    "BadInput",
    "HotlapError",
    "Result",
    "Workload",
    "__version__",
    "apply",
    "compare",
    "export",
    "load",
    "load_workload",
    "nn",
    "profile",
    "train",
    "tune",
    "use",
    "watch",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: they need torch, which would cost `hotlap --help` seconds.
    if name not in __all__:
        raise AttributeError(f"module 'hotlap' has no attribute {name!r}")
    if name == "nn":
        return importlib.import_module("hotlap.nn")
    home = "hotlap.workload" if name == "Workload" else "hotlap.api"
    return getattr(importlib.import_module(home), name)


def __dir__() -> list[str]:
    return list(__all__)
