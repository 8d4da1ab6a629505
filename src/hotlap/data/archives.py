"""Unpacking a data set's archive into the cache."""

import hashlib
import io
import os
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from hotlap.basics.files import cache_folder, stamp
from hotlap.errors import BadInput, HotlapError, one_line

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(_SUFFIXES)


def unpacked(archive: Path) -> Path:
    """The folder with the archive's files. It appears whole or not at all."""
    key = stamp(archive.resolve())
    stem = archive.name.partition(".")[0] or "data"
    folder = cache_folder() / "unpacked" / hashlib.sha256(key).hexdigest()[:16] / stem
    if folder.is_dir():
        return folder
    partial = folder.with_name(f".partial-{os.getpid()}")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        for name, content in _files(archive):
            parts = PureWindowsPath(name)  # which splits at both kinds of slash
            if parts.anchor or ".." in parts.parts:
                raise BadInput(f"{archive} has an entry that leaves its folder: {name}")
            target = partial.joinpath(*parts.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
        if not folder.is_dir():  # unless another process got there first
            partial.rename(folder)
    except HotlapError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise HotlapError(f"can't unpack {archive} into {folder}: {error.strerror}") from None
        raise BadInput(f"{archive} is truncated or damaged ({one_line(error)})") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def _files(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Regular files only: a link could lead later entries out of the folder."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((e.filename, zipped.open(e)) for e in zipped.infolist() if not e.is_dir())
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
        _read_to_the_end(tar)


def _read_to_the_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a cut or damaged header for the end, and stops short of gzip's checksum."""
    stream = tar.fileobj
    assert stream, "it was opened from a file"
    if stream.tell() < tar.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it has no end mark")
    if isinstance(stream, io.BufferedReader):  # uncompressed, so going back is cheap
        stream.seek(tar.offset)
    while rest := stream.read(2**20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("an entry's header can't be read")
