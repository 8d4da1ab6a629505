"""CIFAR-10 in its published layouts: Python 2 pickles, or binary records."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.data.images import ImageData, Split
from hotlap.errors import BadInput, missing_file, one_line

_PIXELS = 3 * 32 * 32
_FOLDERS = (".", "cifar-10-batches-py", "cifar-10-batches-bin")


def read_cifar10(path: Path) -> ImageData:
    """Read the folder with the batch files, or its parent."""
    if not path.exists():
        raise missing_file("data", path)
    for folder in (path / name for name in _FOLDERS):
        for suffix in ("", ".bin"):
            if (folder / f"data_batch_1{suffix}").is_file():
                train = _read_split([folder / f"data_batch_{n}{suffix}" for n in range(1, 6)])
                held_out = _read_split([folder / f"test_batch{suffix}"])
                name = f"CIFAR-10 ({len(train.labels):,} training images)"
                return ImageData(name, train, held_out, classes=10)
    raise BadInput(
        f"no CIFAR-10 in {path}: expected the unpacked cifar-10-batches-py or "
        "cifar-10-batches-bin folder, or its parent"
    )


def _read_split(files: list[Path]) -> Split:
    rows, labels = zip(*map(_read_file, files), strict=True)
    images = np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Split(images, np.concatenate(labels))


def _read_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise BadInput(f"the CIFAR-10 file {path} is missing")
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + _PIXELS)
            rows, labels = records[:, 1:], records[:, 0].astype(np.int64)
        else:
            with path.open("rb") as file:
                content = _ArrayUnpickler(file, encoding="latin1").load()
            content = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
            labels = np.asarray(content["labels"], np.int64)
            rows = np.asarray(content["data"], np.uint8).reshape(len(labels), _PIXELS)
        if not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError("labels outside 0 to 9")
    except Exception as error:
        raise BadInput(f"{path} is truncated or not a CIFAR-10 batch ({one_line(error)})") from None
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
