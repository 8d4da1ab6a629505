"""Trying a write again that an ordinary user's overlay refused. `foreign` says why it does."""

import builtins
import errno
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.basics.importing import when_imported
from hotlap.scripts.containment.covering import SCRIPT_SAVERS, ZIP_WRITER, Original, cover
from hotlap.scripts.containment.foreign import adopt_file

_CHANGES = ("open", "mkdir", "remove", "unlink", "rmdir", "rename", "replace", "symlink", "link")
_CHANGES_OF_ATTRIBUTES = ("chmod", "utime", "truncate")
# C++ and Rust give only the words.
_REFUSAL = os.strerror(errno.EOVERFLOW)
_mending = threading.local()


def retry_refused_writes(unblock: Callable[[Path], None]) -> None:
    """For the rest of this process. `unblock(path)` makes the folders down to `path` writable."""
    changing = partial(_retried, unblock, False)
    saving = partial(_retried, unblock, True)

    def removing_tree(original: Original, *args: Any, **kwargs: Any) -> Any:
        # Beforehand: it may ignore errors, and the folders that it has open stay as they were.
        for path in _paths_in(args, kwargs)[:1]:
            unblock(path)
        return original(*args, **kwargs)

    cover(
        [
            (builtins, "open", changing),
            (shutil, "rmtree", removing_tree),
            *((os, name, changing) for name in (*_CHANGES, *_CHANGES_OF_ATTRIBUTES)),
            *((owner, name, saving) for owner, name in (ZIP_WRITER, *SCRIPT_SAVERS)),
        ]
    )
    when_imported("safetensors.torch", lambda found: cover([(found, "save_file", saving)]))


def _retried(
    unblock: Callable[[Path], None], overwrites: bool, original: Original, /, *args: Any, **kw: Any
) -> Any:
    try:
        return original(*args, **kw)
    except Exception as error:
        if _REFUSAL not in str(error) or getattr(_mending, "now", False):
            raise
    paths = _paths_in(args, kw)
    for path in paths:
        _mend(unblock, path)
    try:
        return original(*args, **kw)
    except Exception as error:
        if _REFUSAL not in str(error) or not (paths and paths[0].is_file()):
            raise
    mode = kw.get("mode", args[1] if len(args) > 1 else "")
    overwrites |= original.__name__ == "open" and "w" in str(mode)
    _mend(adopt_file, paths[0], not overwrites)
    return original(*args, **kw)


def _mend(how: Callable[..., None], *arguments: Any) -> None:
    """If it fails, so will the script's own write, whose error is the one to show."""
    _mending.now = True
    try:
        with suppress(OSError):
            how(*arguments)
    finally:
        _mending.now = False


def _paths_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Path]:
    if any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
        return []
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, str | os.PathLike)]
    return [Path(os.path.realpath(each)) for each in given]
