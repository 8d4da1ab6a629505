"""An ONNX file in fp16, for an engine that computes in whatever types the file has."""

from pathlib import Path
from typing import TYPE_CHECKING

from hotlap.engines import onnx_files

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

_SQUARING = ("Pow", "ReduceL2", "ReduceSumSquare")
# What norms do with squares, up to the product or quotient that scales their input.
_AFTER_SQUARING = (
    *("ReduceMean", "ReduceSum", "Add", "Sqrt", "Reciprocal", "Mul", "Div"),
    *("Clip", "Max", "Cast", "Expand", "Reshape", "Unsqueeze"),
)


def converted(source: Path) -> Path:
    """A copy that computes in fp16, and still takes and returns fp32."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    folder = source.parent / "fp16"
    if not folder.exists():
        model = onnx.load(source)
        _prepare(model.graph)
        own = {node.name for node in model.graph.node}
        model = convert_float_to_float16(
            model, keep_io_types=True, node_block_list=_in_norms(model.graph)
        )
        _drop_repeated_casts(model.graph)
        _skip_round_trips(model.graph, own)
        OnnxModel(model).prune_graph()
        OnnxModel.graph_topological_sort(model.graph)  # the casts were added at the end
        with onnx_files.new_folder(folder) as partial:
            onnx_files.write(model, partial / onnx_files.FILE, onnx_files.is_large(source))
    return folder / onnx_files.FILE


def _prepare(graph: "GraphProto") -> None:
    # The converter would note fp16 also for the weights that it leaves, such as Resize's scales.
    weights = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in weights:
            del graph.value_info[index]
    for node in graph.node:  # it knows nodes by their names, which are optional
        node.name = node.name or f"node_{node.output[0]}"


def _in_norms(graph: "GraphProto") -> list[str]:
    """The nodes from a square to the use of its statistic. In fp16, 256 squared is infinite."""
    varying = {given.name for given in graph.input} - {each.name for each in graph.initializer}
    statistics: set[str] = set()
    found = []
    for node in graph.node:
        read = varying.intersection(node.input)
        if not read or node.op_type in ("Shape", "Size"):
            continue
        varying.update(node.output)
        goes_on = node.op_type in _AFTER_SQUARING and not read.isdisjoint(statistics)
        if _squares(node) or goes_on:
            found.append(node.name)
        if _squares(node) or (goes_on and read <= statistics):
            statistics.update(node.output)
    return found


def _squares(node: "NodeProto") -> bool:
    return node.op_type in _SQUARING or (node.op_type == "Mul" and len(set(node.input)) == 1)


def _drop_repeated_casts(graph: "GraphProto") -> None:
    """The converter of version 1.26 casts a tensor once for each reader, always to one name."""
    first = {node.output[0]: index for index, node in reversed(list(enumerate(graph.node)))}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Cast" and first[node.output[0]] != index:
            del graph.node[index]


def _skip_round_trips(graph: "GraphProto", own: set[str]) -> None:
    """Between two nodes that stay in fp32, the converter casts to fp16 and back."""
    from onnx import TensorProto

    added = [node for node in graph.node if node.name not in own]
    to = {
        dtype: {cast.output[0]: cast.input[0] for cast in added if cast.attribute[0].i == dtype}
        for dtype in (TensorProto.FLOAT16, TensorProto.FLOAT)
    }
    narrowed, widened = to[TensorProto.FLOAT16], to[TensorProto.FLOAT]
    for node in graph.node:
        for index, name in enumerate(node.input):
            if widened.get(name) in narrowed:
                node.input[index] = narrowed[widened[name]]
