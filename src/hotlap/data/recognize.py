"""From a `--data` argument to images, whatever their layout."""

import os
from pathlib import Path

from hotlap.basics.files import expanded
from hotlap.data import archives, downloads, image_folders
from hotlap.data.cifar import find_cifar
from hotlap.data.images import ImageData
from hotlap.data.npz import read_npz
from hotlap.errors import BadInput, missing_file, unknown

GENERATED = "generated"


def locate(data: str | os.PathLike[str], on_progress: downloads.OnProgress | None = None) -> Path:
    """The folder or file to read, after any download and unpacking."""
    path = expanded(data)
    if not path.exists():
        name = str(data).lower().replace("_", "-").replace("cifar-", "cifar")
        if name in downloads.SOURCES:
            path = downloads.downloaded(name, on_progress)
        elif name.startswith(("cifar", "tiny")) and name.replace("-", "").isalnum():
            raise unknown("data set or folder", data, downloads.SOURCES)
        else:
            raise missing_file("data", path)
    if archives.is_archive(path) and on_progress:
        on_progress(f"Unpacking {path.name}", 0, None)
    return archives.unpacked(path) if archives.is_archive(path) else path


def read_data(data: str | os.PathLike[str], image_size: int | None, seed: int) -> ImageData:
    path = locate(data)
    if path.suffix.lower() == ".npz":
        return read_npz(path, seed)
    while path.is_dir():
        inner = image_folders.subfolders(path)
        if cifar := find_cifar([path, *inner]):
            return cifar
        # A parent of data sets must not pass for a folder of classes.
        sets = (
            [] if image_folders.has_splits(path) else list(filter(image_folders.has_splits, inner))
        )
        if len(sets) > 1:
            raise BadInput(f"{data} holds several data sets. Name one, such as {sets[0]}")
        if not sets and (images := image_folders.read_image_folders(path, image_size, seed)):
            return images
        if len(sets or inner) != 1:
            break
        (path,) = sets or inner
    raise BadInput(
        f"no data set in {data}: expected CIFAR-10, CIFAR-100, Tiny ImageNet, a folder of images "
        "for each of two or more classes, an archive of one of those, or an .npz file"
    )
