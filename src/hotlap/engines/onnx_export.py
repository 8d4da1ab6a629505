"""Exporting to ONNX, once for all the engines, processes and runs."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.engines import onnx_files, shelf
from hotlap.engines.fingerprint import fingerprint
from hotlap.engines.onnx_model import OnnxModel
from hotlap.engines.shapes import Axes, Tensors, export_open, fits
from hotlap.engines.signature import Flat
from hotlap.engines.size_bounds import bounds_of, why_outside
from hotlap.errors import HotlapError, one_line

PACKAGES = ("onnx", "onnxscript", "onnxruntime")

# Deferred conditions on sizes don't say whose code they come from, and guards do.
_DEFERRING = "torch.onnx._flags.PREFER_DEFERRED_RUNTIME_ASSERTS_OVER_GUARDS"
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


def export_onnx(
    model: Flat, tensors: Tensors, axes: Axes, cache: Path, unfused: bool = False
) -> Path:
    """The exported file, in a folder of its own under `cache`, which is for one model only."""
    sizes = [tuple(tensor.shape) for tensor in tensors]
    opened = [
        [None if dim in dims else size for dim, size in enumerate(shape)]
        for shape, dims in zip(sizes, axes, strict=True)
    ]
    # The second is for sizes that the first turned out not to suit.
    for shapes in (opened, [opened, sizes]):
        key = shelf.digest([shapes, [tensor.dtype for tensor in tensors], unfused])
        path = cache / f"onnx-{key}" / onnx_files.FILE
        if not path.exists():
            shelf.provide(
                path.parent,
                partial(_shelf_key, model, tensors, key),
                lambda folder: _write(model, tensors, axes, folder / onnx_files.FILE, unfused),
            )
            break
        declared = [given.shape for given in onnx_files.inputs_of(path)]
        if fits(declared, tensors) and not why_outside(onnx_files.bounds_in(path), tensors):
            break
    return path


def _shelf_key(model: Flat, tensors: Tensors, sizes: str) -> str | None:
    found = None if isinstance(model.model, OnnxModel) else fingerprint(model, tensors)
    return found and f"{found} {sizes} {[tensor.device.type for tensor in tensors]}"


def _write(model: Flat, tensors: Tensors, axes: Axes, path: Path, unfused: bool) -> None:
    if isinstance(model.model, OnnxModel):
        onnx_files.copy(model.model.path, path)
        return
    exported = _WithDropout(model.model, model.signature) if unfused else model

    def export(examples: Tensors, dynamic_shapes: Any) -> tuple[Any, list[str]]:
        program: Any = torch.onnx.export(
            exported,
            tuple(examples),
            input_names=[f"input{index}" for index in range(len(tensors))],
            dynamic_shapes=dynamic_shapes,
            optimize=not unfused,
            verbose=False,
        )
        return program, bounds_of(program.exported_program)

    try:
        with warnings.catch_warnings(action="ignore"), mock.patch(_DEFERRING, False, create=True):
            program, bounds = export_open(export, tensors, axes)
    except Exception as error:
        raise HotlapError(f"ONNX export failed: {one_line(error.__cause__ or error)}") from None
    for node in program.model.graph.all_nodes():
        # These hold the user's source lines and paths, and the file is made to be shipped.
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    if bounds:
        program.model.metadata_props[onnx_files.BOUNDS] = "\n".join(bounds)
    program.save(path)  # weights go to a second file only above protobuf's 2 GB


class _WithDropout(Flat):
    """In evaluation the exporter leaves dropout out. This keeps it, as nodes that do nothing."""

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _DropoutNodes():
            return super().forward(*tensors)


class _DropoutNodes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPOUTS or kwargs["training"]:
            return func(*args, **kwargs)
        x, ratio = args[0], torch.tensor(float(kwargs["p"]))
        return torch.onnx.ops.symbolic("Dropout", (x, ratio), dtype=x.dtype, shape=x.shape)
