"""Images and labels in a NumPy `.npz` file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotlap.data.images import ImageData, Split, split_by_seed
from hotlap.errors import BadInput, one_line
from hotlap.report.text import plural

_IMAGES = ("x", "images", "imgs", "data")
_LABELS = ("y", "labels", "targets", "target")
_HELD_OUT = ("val", "valid", "test")
_NUMBERS = "biuf"  # kinds of dtype


def read_npz(path: Path, seed: int) -> ImageData:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {key.lower(): np.atleast_1d(file[key]) for key in file.files}
    except Exception as error:
        raise BadInput(
            f"{path} is truncated or not a plain .npz file ({one_line(error)})"
        ) from None
    train = _pair(arrays, "train") or _pair(arrays, "")
    if train is None:
        raise BadInput(
            f"{path} needs x_train and y_train (with x_test and y_test, if any), or images and "
            f"labels. It has: {', '.join(arrays)}"
        )
    pairs = [train, *filter(None, (_pair(arrays, name) for name in _HELD_OUT))][:2]
    pairs = [(_channels_last(images, path), _flat(labels, path)) for images, labels in pairs]
    for images, labels in pairs:
        if len(images) != len(labels):
            raise BadInput(
                f"{path} has {plural(len(images), 'image')} but {plural(len(labels), 'label')}"
            )
    if sum(len(labels) for _, labels in pairs) < 2:
        raise BadInput(f"{path} has one image, so none can be held out")
    if len({labels.dtype.kind == "U" for _, labels in pairs}) > 1:
        raise BadInput(f"{path}: the labels are names in one split, and numbers in the other")
    scale = _pixel_scale([images for images, _ in pairs], path)
    classes = np.unique(np.concatenate([labels for _, labels in pairs]))
    if classes.dtype.kind in "iu" and 0 <= classes[0] <= classes[-1] < 100_000:
        classes = np.arange(int(classes[-1]) + 1)  # numbers keep their meaning, gaps or not
    splits = [
        Split(_as_rgb(images, scale), np.searchsorted(classes, labels).astype(np.int64))
        for images, labels in pairs
    ]
    train_split, held_out = splits if len(splits) == 2 else split_by_seed(splits[0], seed)
    return ImageData(path.name, train_split, held_out, [str(name) for name in classes])


def _pair(arrays: Mapping[str, np.ndarray], split: str) -> tuple[np.ndarray, np.ndarray] | None:
    def find(names: tuple[str, ...]) -> np.ndarray | None:
        keys = (key.strip("_") for name in names for key in (f"{name}_{split}", f"{split}_{name}"))
        return next((arrays[key] for key in keys if key in arrays), None)

    images, labels = find(_IMAGES), find(_LABELS)
    if images is None or labels is None or not labels.size:
        return None
    return images, labels


def _flat(labels: np.ndarray, path: Path) -> np.ndarray:
    """One name or number for each image."""
    is_number = labels.dtype.kind in _NUMBERS and np.isfinite(labels).all()
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] == 1 and labels.dtype.kind in "SU":
        names = rows[:, 0]
        return np.char.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names
    if not is_number or rows.shape[1] != max(labels.shape[1:], default=1):
        raise BadInput(f"{path}: each label must be a name, a finite number or a one-hot row")
    if rows.shape[1] > 1:
        return rows.argmax(1)
    is_whole = labels.dtype.kind == "f" and not (rows % 1).any() and abs(rows).max() < 2**31
    return rows[:, 0].astype(np.int64) if is_whole else rows[:, 0]


def _channels_last(images: np.ndarray, path: Path) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or not images.size:
        raise BadInput(f"{path}: the images must be N×H×W, N×H×W×C or N×C×H×W")
    if images.dtype.kind not in _NUMBERS:
        raise BadInput(f"{path}: pixels must be numbers, not {images.dtype}")
    return images


def _pixel_scale(splits: list[np.ndarray], path: Path) -> float:
    """One for all splits that aren't bytes already, or a dark one would pass for 0 to 1."""
    ranges = [(images.min(), images.max()) for images in splits if images.dtype != np.uint8]
    for low, high in ranges:
        if not 0 <= low <= high <= 255:
            raise BadInput(f"{path}: pixels must be 0 to 255 or 0 to 1, not {low:g} to {high:g}")
    return 255.0 if all(high <= 1 for _, high in ranges) else 1.0


def _as_rgb(images: np.ndarray, scale: float) -> NDArray[np.uint8]:
    if images.dtype != np.uint8:
        images = np.rint(images * scale).astype(np.uint8)
    _, height, width, channels = images.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    images = images[:, top : top + side, left : left + side, :3]
    return np.repeat(images, 3, axis=3) if channels == 1 else images
