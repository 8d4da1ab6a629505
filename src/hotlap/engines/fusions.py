"""ONNX Runtime's fused operators for transformers, which it doesn't find in an export by itself."""

import warnings
from contextlib import suppress
from pathlib import Path

import torch

from hotlap.engines import onnx_files, shelf
from hotlap.engines.onnx_runtime import OnnxRuntime
from hotlap.engines.session import Setup
from hotlap.engines.shapes import Tensors
from hotlap.pytorch.closeness import least_exact_bound, output_error

_ATTENTIONS = {"Attention", "MultiHeadAttention", "GroupQueryAttention"}


def with_fused_attention(source: Path, example: Tensors) -> Path:
    """A file that only ONNX Runtime can run; or `source`, if it has no attention to fuse."""
    operators = {node.op_type for node in onnx_files.read_graph(source).node}
    if not {"Softmax", "MatMul"} <= operators or onnx_files.weight_files(source):
        return source
    folder = source.parent / "fused"
    shelf.provide(
        folder,
        lambda: shelf.digest(["fused", source]),
        lambda partial: _write(source, partial / onnx_files.FILE, example),
    )
    return path if (path := folder / onnx_files.FILE).exists() else source


def _write(source: Path, path: Path, example: Tensors) -> None:
    """Nothing is written unless attention was fused and still gives the same outputs."""
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        model, _ = optimize_for_ort(ir.load(source))
        if any(node.op_type in _ATTENTIONS for node in model.graph):
            ir.save(model, path)
            setup = Setup(torch.device("cpu"))
            found, expected = (list(OnnxRuntime(each, setup)(*example)) for each in (path, source))
            if output_error(found, expected) <= least_exact_bound(expected):
                return
    path.unlink(missing_ok=True)
