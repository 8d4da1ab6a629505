"""Exporting to ONNX, once for each set of shapes."""

import hashlib
import importlib.util
import warnings
from pathlib import Path
from typing import Any

import torch

from hotlap.engines.shapes import Axes, Tensors, export_open
from hotlap.engines.signature import Flat
from hotlap.errors import HotlapError, one_line

FILE = "model.onnx"
INSTALL = 'pip install ".[onnx]" in the hotlap folder'


def missing_packages() -> list[str]:
    names = ("onnx", "onnxscript", "onnxruntime")
    return [name for name in names if importlib.util.find_spec(name) is None]


def export_onnx(model: Flat, tensors: Tensors, axes: Axes, cache: Path) -> Path:
    """The exported file, in a folder of its own under `cache`, which is for one model only."""
    key = repr([axes, [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]])
    folder = cache / f"onnx-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if folder.exists():
        return folder / FILE
    names = [f"input{index}" for index in range(len(tensors))]

    def export(examples: Tensors, dynamic_shapes: Any) -> Any:
        return torch.onnx.export(
            model, tuple(examples), input_names=names, dynamic_shapes=dynamic_shapes, verbose=False
        )

    try:
        with warnings.catch_warnings(action="ignore"):
            program = export_open(export, tensors, axes)
    except Exception as error:
        raise HotlapError(f"ONNX export failed: {one_line(error.__cause__ or error)}") from None
    for node in program.model.graph.all_nodes():
        # These hold the user's source lines and paths, and the file is made to be shipped.
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    program.save(partial / FILE)  # weights go to a second file only above protobuf's 2 GB
    partial.rename(folder)
    return folder / FILE
