"""Linux system calls that Python has no wrapper for."""

import ctypes
import os
from typing import Any


def call(name: str, *arguments: Any) -> int:
    """A function of the C library, raising OSError where it fails."""
    converted = (
        os.fsencode(each) if isinstance(each, str | os.PathLike) else each for each in arguments
    )
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in converted]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
