"""Recognizing a full disk, and a cache that can't be written."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

# The last three are how torch.save says it.
_FULL = re.compile(
    "No space left on device|quota exceeded|file write failed|unexpected pos|iostream error"
)
# These name another place: a DataLoader's shared memory, or a file in the run folder.
_ELSEWHERE = re.compile(r"</torch_|\bshm\b|can't write ")
_NEARLY_NOTHING = 2**20
_COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def full_scratch(scratch: Path, error: str) -> str | None:
    """What to tell the user, if `error` may come from `scratch` being full."""
    with suppress(OSError):
        free = shutil.disk_usage(scratch).free
        if free < _NEARLY_NOTHING or (_FULL.search(error) and not _ELSEWHERE.search(error)):
            return (
                f"A disk is full. The scratch folder {scratch} has {free / 2**20:,.0f} MiB free, "
                "and TMPDIR moves it"
            )
    return None


def drop_unwritable_compile_cache() -> str | None:
    """Much of torch can't even be imported with one. Returns a warning if it was dropped."""
    if not (folder := os.environ.get(_COMPILE_CACHE)):
        return None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        del os.environ[_COMPILE_CACHE]
        return (
            f"{_COMPILE_CACHE} is {folder}, which can't be written ({error.strerror}), "
            "so PyTorch's default is used."
        )
    return None
