"""Without an overlay: sending the writes that Python makes to a shadow of the file system."""

import builtins
import errno
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hotlap.basics.importing import when_imported
from hotlap.scripts.containment.covering import SCRIPT_SAVERS, ZIP_WRITER, Original, cover

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def redirect_writes(shadow: Path, real: Sequence[Path]) -> None:
    """For the rest of this process. Paths under `real` are left alone."""
    files = _Files(shadow, real)
    sys.dont_write_bytecode = True
    of_os: tuple[tuple[list[str], Original], ...] = (
        (["open"], files.open_descriptor),
        (["stat", "lstat", "access", "readlink", "chdir"], files.reading),
        (["chmod", "utime", "truncate", "chown", "setxattr"], files.changing),
        (["mkdir"], files.make_folder),
        (["remove", "unlink", "rmdir"], files.remove),
        (["rename", "replace"], files.move),
        (["symlink", "link"], files.link),
        (["listdir", "scandir"], files.listing),
    )
    cover(
        [
            # Its safer form works through open folders, which are the real ones.
            (shutil, "rmtree", lambda _, *args, **kwargs: files.remove_tree(*args, **kwargs)),
            (builtins, "open", files.open_file),
            *((os, name, around) for names, around in of_os for name in names),
            (*ZIP_WRITER, files.writing_first),
            *((owner, name, files.writing_second) for owner, name in SCRIPT_SAVERS),
        ]
    )
    when_imported("safetensors.torch", files.cover_safetensors)


class _Files:
    """A file is read from the shadow once it is there, and a removed one is only hidden."""

    def __init__(self, shadow: Path, real: Sequence[Path]) -> None:
        self._shadow, self._real = str(shadow), tuple(f"{path}{os.sep}" for path in real)
        self._removed: set[str] = set()
        self._resolving = threading.local()

    def open_file(
        self, original: Original, file: Any, mode: str = "r", *args: Any, **kw: Any
    ) -> Any:
        if set(mode) & set("wax+") and not kw.get("opener"):
            return original(self._to_write(file, keep="w" not in mode), mode, *args, **kw)
        return original(file if kw.get("opener") else self._to_read(file), mode, *args, **kw)

    def open_descriptor(
        self, original: Original, path: Any, flags: int, *args: Any, **kw: Any
    ) -> Any:
        path = (
            self._to_write(path, not flags & os.O_TRUNC)
            if flags & _WRITING
            else self._to_read(path)
        )
        return original(path, flags, *args, **kw)

    def reading(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(path if kwargs.get("dir_fd") else self._to_read(path), *args, **kwargs)

    def changing(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._to_write(path, keep=True), *args, **kwargs)

    def writing_first(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._to_write(path, keep=False), *args, **kwargs)

    def writing_second(self, original: Original, what: Any, *args: Any, **kwargs: Any) -> Any:
        named = {k: self._to_write(v, False) for k, v in kwargs.items() if k in ("f", "filename")}
        first = [self._to_write(path, keep=False) for path in args[:1]]
        return original(what, *first, *args[1:], **(kwargs | named))

    def cover_safetensors(self, module: Any) -> None:
        cover([(module, "save_file", self.writing_second), (module, "load_file", self.reading)])

    def make_folder(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._covered(path) and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        original(self._to_write(path, keep=False), *args, **kwargs)

    def remove(self, original: Original, path: Any, **kwargs: Any) -> None:
        if (name := self._covered(path)) is None:
            original(path, **kwargs)
            return
        os.lstat(path)  # raises if it is missing
        if original.__name__ == "rmdir" and os.listdir(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self.remove_tree(name)

    def remove_tree(self, path: Any, ignore_errors: bool = False, *_: Any, **__: Any) -> None:
        name = self._covered(path)
        if not (ignore_errors or os.path.lexists(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        ours = self._shadow_of(name) if name else os.fspath(path)
        if name:
            self._removed.add(name)
        if os.path.isdir(ours) and not os.path.islink(ours):
            for entry in list(_SCAN(ours)):
                self.remove_tree(entry.path, ignore_errors=True)
            os.rmdir(ours)
        elif os.path.lexists(ours):
            os.unlink(ours)

    def move(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        name = self._covered(src)
        if name and os.path.isdir(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
        else:
            original(self._to_write(src, keep=True), self._to_write(dst, keep=False), **kwargs)
        if name:
            self.remove_tree(name, ignore_errors=True)

    def link(self, original: Original, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """Writes through the link then reach the shadow of its target."""
        target = Path(dst).parent / src if original.__name__ == "symlink" else src
        original(
            self._to_write(target, keep=True), self._to_write(dst, keep=False), *args, **kwargs
        )

    def listing(self, original: Original, path: Any = ".") -> Any:
        name = self._covered(path)
        touched = name and (self._removed or _exists(self._shadow_of(name)))
        if not (name and touched):
            return original(path)
        ours = self._shadow_of(name)
        folders = [*([] if self._is_removed(name) else [path]), ours]
        if not (folders := [folder for folder in folders if _exists(folder)]):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        entries = {
            os.fsdecode(entry.name): _Entry(entry, os.path.join(path, entry.name))
            for folder in folders
            for entry in _SCAN(folder)
            if folder is ours or not self._is_removed(os.path.join(name, os.fsdecode(entry.name)))
        }
        return list(entries) if original.__name__ == "listdir" else _Scan(entries.values())

    def _covered(self, path: Any) -> str | None:
        """The path in full, unless it is no path or is one that stays real."""
        if getattr(self._resolving, "now", False) or not isinstance(
            path, str | bytes | os.PathLike
        ):
            return None
        self._resolving.now = True  # resolving links calls the patched functions
        try:
            folder, last = os.path.split(os.path.abspath(os.fsdecode(path)))
            name = os.path.join(os.path.realpath(folder), last)
        finally:
            self._resolving.now = False
        if name.startswith(self._shadow + os.sep) or f"{name}{os.sep}".startswith(self._real):
            return None
        return name

    def _shadow_of(self, name: str) -> str:
        return self._shadow + os.path.splitdrive(name)[1]

    def _is_removed(self, name: str) -> bool:
        return bool(self._removed) and any(
            str(each) in self._removed for each in (Path(name), *Path(name).parents)
        )

    def _to_read(self, path: Any) -> Any:
        if (name := self._covered(path)) is None:
            return path
        ours = self._shadow_of(name)
        only_ours = self._is_removed(name) or not _exists(name)
        if (_exists(ours) and (only_ours or not os.path.isdir(ours))) or self._is_removed(name):
            return ours
        return path

    def _to_write(self, path: Any, keep: bool) -> Any:
        if (name := self._covered(path)) is None:
            return path
        ours = self._shadow_of(name)
        if not os.path.isdir(os.path.dirname(name)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        os.makedirs(os.path.dirname(ours), exist_ok=True)
        if keep and not _exists(ours) and _exists(name) and not self._is_removed(name):
            os.mkdir(ours) if os.path.isdir(name) else shutil.copy(name, ours)
        return ours


class _Entry:
    """An `os.DirEntry` under the path that the script knows it by."""

    def __init__(self, entry: os.DirEntry[Any], path: Any) -> None:
        self._entry, self.path = entry, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Scan:
    def __init__(self, entries: Any) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close


def _exists(path: Any) -> bool:
    try:
        _LSTAT(path)
    except (OSError, ValueError):
        return False
    return True


# As they are before the patches.
_LSTAT, _SCAN = os.lstat, os.scandir
