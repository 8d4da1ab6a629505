"""CIFAR-10 and CIFAR-100 in their published layouts: Python 2 pickles, or binary records."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotlap.data.images import ImageData, Split
from hotlap.errors import BadInput, one_line

_PIXELS = 3 * 32 * 32


class _Edition(NamedTuple):
    classes: int
    train_files: tuple[str, ...]
    test_file: str
    labels_key: str
    label_bytes: int  # CIFAR-100's records have the coarse label before the fine one


_EDITIONS = (
    _Edition(10, tuple(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "labels", 1),
    _Edition(100, ("train",), "test", "fine_labels", 2),
)


def find_cifar(folders: Sequence[Path]) -> ImageData | None:
    """Read the first of these folders that holds batch files. CIFAR-10 goes before CIFAR-100."""
    for edition in _EDITIONS:
        for folder in folders:
            for suffix in ("", ".bin"):
                if (folder / f"{edition.train_files[0]}{suffix}").is_file():
                    train, held_out = (
                        _read_split([folder / f"{name}{suffix}" for name in names], edition)
                        for names in (edition.train_files, [edition.test_file])
                    )
                    classes = [str(label) for label in range(edition.classes)]
                    return ImageData(f"CIFAR-{edition.classes}", train, held_out, classes)
    return None


def _read_split(files: list[Path], edition: _Edition) -> Split:
    rows, labels = zip(*(_read_file(file, edition) for file in files), strict=True)
    images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Split(images, np.concatenate(labels))


def _read_file(path: Path, edition: _Edition) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise BadInput(f"the CIFAR-{edition.classes} file {path} is missing")
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, edition.label_bytes + _PIXELS)
            rows, labels = records[:, -_PIXELS:], records[:, -_PIXELS - 1].astype(np.int64)
        else:
            with path.open("rb") as file:
                content = _ArrayUnpickler(file, encoding="latin1").load()
            content = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
            labels = np.asarray(content[edition.labels_key], np.int64)
            rows = np.asarray(content["data"], np.uint8).reshape(len(labels), _PIXELS)
        if not 0 <= labels.min() <= labels.max() < edition.classes:
            raise ValueError(f"labels outside 0 to {edition.classes - 1}")
    except Exception as error:
        raise BadInput(
            f"{path} is truncated or not a CIFAR-{edition.classes} batch ({one_line(error)})"
        ) from None
    return rows, labels


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return str.encode
        empty = np.empty(0)
        allowed = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": empty.__reduce__()[0],
            "_frombuffer": empty.__reduce_ex__(5)[0],
        }
        if module.split(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which a data file doesn't")
