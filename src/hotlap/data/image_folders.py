"""A folder for each class, and Tiny ImageNet, whose validation images share one folder."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from hotlap.basics.files import exists, read_text
from hotlap.data.image_files import ImageFiles, usual_side
from hotlap.data.images import ImageData, Split, split_by_seed
from hotlap.errors import BadInput

_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".jp2",
    ".pbm",
    ".pnm",
    ".tga",
)
_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing")
_ANNOTATIONS = "val_annotations.txt"
_LARGEST_DEFAULT_SIDE = 224

FilesByClass = dict[str, list[str]]


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_junk(path.name))


def has_splits(folder: Path) -> bool:
    return _train_folder({path.name.lower(): path for path in subfolders(folder)}) is not None


def _train_folder(by_name: dict[str, Path]) -> Path | None:
    found = next((by_name[name] for name in _TRAIN if name in by_name), None)
    # Among other classes, as in CIFAR-100, a "train" with no classes in it is the vehicle.
    among_classes = len(by_name) > 2 and not by_name.keys() & _HELD_OUT
    return None if found and among_classes and not subfolders(found) else found


def read_image_folders(folder: Path, image_size: int | None, seed: int) -> ImageData | None:
    """None if there are no folders of images here."""
    by_name = {path.name.lower(): path for path in subfolders(folder.resolve())}
    train_folder = _train_folder(by_name)
    train = _by_class(train_folder or folder.resolve())
    if len(train) < 2:
        return None
    # A test folder without labels, as competitions have, gives no classes and is passed over.
    labelled = (_held_out(by_name[name], train) for name in _HELD_OUT if name in by_name)
    held_out = next(filter(None, labelled), None) if train_folder else None
    side = usual_side([path for paths in train.values() for path in paths])
    side = min(side, image_size or _LARGEST_DEFAULT_SIDE)
    labels = {name: label for label, name in enumerate(sorted(train))}

    def as_split(files: FilesByClass) -> Split:
        paths = [path for name in sorted(files) for path in files[name]]
        numbers = [labels[name] for name in sorted(files) for _ in files[name]]
        return Split(ImageFiles(paths, side), np.array(numbers, np.int64))

    everything = as_split(train)
    splits = (everything, as_split(held_out)) if held_out else split_by_seed(everything, seed)
    tiny = "val" in by_name and (by_name["val"] / _ANNOTATIONS).is_file()
    return ImageData("Tiny ImageNet" if tiny else folder.resolve().name, *splits, sorted(train))


def _held_out(folder: Path, train: FilesByClass) -> FilesByClass:
    found: FilesByClass = {}
    if (folder / _ANNOTATIONS).is_file() and (folder / "images").is_dir():
        for number, line in enumerate(read_text(folder / _ANNOTATIONS).splitlines(), 1):
            if len(words := line.split("\t" if "\t" in line.strip() else None)) == 1:
                raise BadInput(f"{folder / _ANNOTATIONS}, line {number}: no class after the file")
            if words:
                if not exists(image := folder / "images" / words[0]):
                    raise BadInput(f"{folder / _ANNOTATIONS}, line {number}: {image} is missing")
                found.setdefault(words[1], []).append(str(image))
    else:
        found = _by_class(folder)
    if len(found) == 1 and not found.keys() & train.keys():
        return {}
    if strangers := sorted(found.keys() - train.keys()):
        raise BadInput(f"{folder} has classes that the training images lack: {strangers[:5]}")
    return found


def _by_class(folder: Path) -> FilesByClass:
    # macOS and other systems spell the same accented name differently.
    found = {
        unicodedata.normalize("NFC", path.name): _images_in(path) for path in subfolders(folder)
    }
    return {name: paths for name, paths in found.items() if paths}


def _images_in(folder: Path) -> list[str]:
    paths = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_junk(name)]
        images = (name for name in files if name.lower().endswith(_EXTENSIONS))
        paths += [f"{parent}{os.sep}{name}" for name in images if not _is_junk(name)]
    return sorted(paths)


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")
