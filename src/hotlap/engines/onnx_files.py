"""Reading, writing and copying ONNX files, whose weights may be in a second file."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import onnx

FILE = "model.onnx"
# In a file's metadata: the bounds on its inputs' sizes, one on each line.
BOUNDS = "hotlap.size_bounds"
# Protobuf can't hold 2 GB.
_LARGEST_SINGLE_FILE = 1_800_000_000


class Input(NamedTuple):
    name: str
    shape: list[int | None]
    dtype: str


def _read(path: Path) -> "onnx.ModelProto":
    """Without the weights that are in a second file."""
    import onnx

    return onnx.load(path, format="protobuf", load_external_data=False)


def read_graph(path: Path) -> "onnx.GraphProto":
    return _read(path).graph


def inputs_of(path: Path) -> list[Input]:
    import onnx

    graph = read_graph(path)
    weights = {tensor.name for tensor in graph.initializer}  # which old files list as inputs
    return [
        Input(
            given.name,
            [max(size.dim_value, 0) or None for size in given.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type).name,
        )
        for given in graph.input
        if given.name not in weights
    ]


def bounds_in(path: Path) -> list[str]:
    entries = _read(path).metadata_props
    return next((entry.value.splitlines() for entry in entries if entry.key == BOUNDS), [])


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *weight_files(path)])


def is_large(path: Path) -> bool:
    return size_of(path) > _LARGEST_SINGLE_FILE


def copy(source: Path, path: Path) -> list[Path]:
    """As one file where that is possible. Returns the file of weights if it isn't."""
    import onnx

    if weight_files(source):
        write(onnx.load(source, format="protobuf"), path, is_large(source))
    else:
        shutil.copyfile(source, path)
    return weight_files(path)


def write(model: "onnx.ModelProto", path: Path, large: bool) -> None:
    import onnx

    onnx.save(model, path, save_as_external_data=large, location=f"{path.name}.data")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder that appears whole or not at all, since the process may be ended at any time."""
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(folder)


def weight_files(path: Path) -> list[Path]:
    entries = (entry for tensor in read_graph(path).initializer for entry in tensor.external_data)
    return sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
