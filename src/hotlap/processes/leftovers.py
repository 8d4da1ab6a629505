"""A worker ends by SIGKILL, so what it would have cleaned up must be where the run can find it."""

import multiprocessing.process
import multiprocessing.util
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

# A socket's whole path must fit in about 104 bytes.
_LONGEST_SOCKET_FOLDER = 64
_with_defaults = vars(tempfile)["_sanitize_params"]


def leave_things_in(scratch: Path) -> None:
    """`gettempdir()` stays as it is, since compilers and users keep their caches there."""

    def in_scratch(prefix: Any, suffix: Any, folder: Any) -> Any:
        if folder is None and tempfile.tempdir == usual:
            is_bytes = bytes in (type(prefix), type(suffix))
            folder = os.fsencode(scratch) if is_bytes else str(scratch)
        return _with_defaults(prefix, suffix, folder)

    vars(multiprocessing.process.current_process())["_config"]["semprefix"] = f"/hl{os.getpid()}"
    if len(os.fsencode(scratch)) <= _LONGEST_SOCKET_FOLDER:
        tempfile.tempdir = str(scratch)
        multiprocessing.util.get_temp_dir()
        tempfile.tempdir = None
        usual = tempfile.gettempdir()
        vars(tempfile)["_sanitize_params"] = in_scratch


def leave_temporary_files_alone() -> None:
    vars(tempfile)["_sanitize_params"] = _with_defaults


def remove_semaphores(worker: int) -> None:
    """Those of loaders that don't fork. Only Linux shows them as files."""
    for semaphore in Path("/dev/shm").glob(f"sem.hl{worker}-*"):
        with suppress(OSError):
            semaphore.unlink()
