"""Exported and quantized models, kept between runs in the user's cache folder.

A run works on its own copy, so another run may clear the shelf at any time, and a shelf that is
read-only or full costs only time.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from hotlap.basics.files import cache_folder
from hotlap.engines.onnx_files import new_folder
from hotlap.machine.environment import package_versions
from hotlap.version import __version__

MOST_BYTES = 2 * 2**30

T = TypeVar("T")


def provide(folder: Path, key: Callable[[], str | None], make: Callable[[Path], None]) -> None:
    """Fill `folder` from the shelf, or else by `make`. Nothing is kept under a key of None."""
    if folder.exists():
        return
    with new_folder(folder) as partial:
        name = key()
        kept = _place(name) if name else None
        if kept and _take(kept, partial):
            return
        make(partial)
        if kept:
            with suppress(OSError):
                _put(partial, kept)


def loaded(key: str, make: Callable[[Path], None], load: Callable[[Path], T], scratch: Path) -> T:
    """For a model that is read whole into memory, and so needs no copy of its files."""
    kept = _place(key)
    with suppress(OSError, ValueError, RuntimeError):
        (stored,) = kept.iterdir()
        if _content(stored) == stored.name:
            with suppress(OSError):
                os.utime(kept)
            return load(stored)
    shutil.rmtree(kept, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        make(Path(folder))
        with suppress(OSError):
            _put(Path(folder), kept)
        return load(Path(folder))


def take(key: str, folder: Path) -> bool:
    """Fill an empty folder from the shelf, if that has anything under the key."""
    return _take(_place(key), folder)


def forget(key: str) -> None:
    shutil.rmtree(_place(key), ignore_errors=True)


def digest(parts: Iterable[object]) -> str:
    """Of tensors and files by their content, and of anything else by its repr."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            plain = part.dequantize() if part.is_quantized else part.detach().to_dense()
            values = plain.contiguous().reshape(-1).view(torch.uint8)
            total.update(values.numpy(force=True).data)
            part = (part.dtype, part.shape)
        elif isinstance(part, Path):
            with part.open("rb") as file:
                part = hashlib.file_digest(file, "sha256").hexdigest()
        total.update(f"{part!r}\n".encode())
    return total.hexdigest()[:32]


def _place(key: str) -> Path:
    return cache_folder() / "models" / digest([key, *_versions()])


def _versions() -> list[object]:
    return [__version__, digest(sorted(Path(__file__).parent.glob("*.py"))), package_versions()]


def _content(folder: Path) -> str:
    return digest(part for file in sorted(folder.iterdir()) for part in (file.name, file))


def _take(kept: Path, folder: Path) -> bool:
    with suppress(OSError, ValueError):
        (stored,) = kept.iterdir()  # named after its content, which shows any damage
        for file in stored.iterdir():
            shutil.copyfile(file, folder / file.name)
        if _content(folder) == stored.name:
            with suppress(OSError):
                os.utime(kept)
            return True
    shutil.rmtree(kept, ignore_errors=True)
    for file in folder.iterdir():
        file.unlink()
    return False


def _put(folder: Path, kept: Path) -> None:
    room = MOST_BYTES - _bytes_in(folder)
    if room < MOST_BYTES // 2:
        return
    kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in sorted(kept.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
        room -= _bytes_in(other)
        if room < 0:
            shutil.rmtree(other, ignore_errors=True)
    partial = Path(tempfile.mkdtemp(dir=kept.parent, prefix="partial-"))
    try:
        shutil.copytree(folder, partial / _content(folder))
        partial.rename(kept)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
