"""Rewriting an ONNX file's convolutions on tiny feature maps as matrix products.

The engines' convolutions reuse a weight only along a row of one image, so on a 1×1 or 2×2 map they
wait for memory. A matrix product reuses it over the whole batch, and has no taps that meet padding.
"""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hotlap.engines import onnx_files
from hotlap.engines.onnx_layers import RENAMED

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

_MOST_PIXELS = 4
# A matrix that links several output pixels repeats weights, which only a batch makes up for.
SMALLEST_BATCH = 8
_COUNT = "rewritten.txt"
# They treat each value alike, so they can stay in the products' layout.
_ELEMENTWISE = ("Relu", "Add", "Mul", "Gelu", "Sigmoid", "HardSwish", "LeakyRelu", "Tanh")


def with_matrix_products(source: Path, batch_size: int) -> tuple[Path, int]:
    """The rewritten file, and how many convolutions it has lost. `source` itself if none."""
    import onnx

    batched = batch_size >= SMALLEST_BATCH
    folder = source.parent / f"tiny-maps-{'batched' if batched else 'single'}"
    if not folder.exists():
        with onnx_files.new_folder(folder) as partial:
            shapes = onnx.shape_inference.infer_shapes(onnx.load(source, load_external_data=False))
            model = onnx.load(source)
            if count := _Rewriter(model.graph, shapes.graph, batched).rewrite():
                onnx_files.write(model, partial / onnx_files.FILE, onnx_files.is_large(source))
            (partial / _COUNT).write_text(str(count))
    count = int((folder / _COUNT).read_text())
    return folder / onnx_files.FILE if count else source, count


class _Rewriter:
    """A tensor in *rows* has its channels last, in a matrix with a row per sample or per pixel."""

    def __init__(self, graph: "GraphProto", with_shapes: "GraphProto", batched: bool) -> None:
        self._graph, self._batched = graph, batched
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        described = (*with_shapes.input, *with_shapes.value_info, *with_shapes.output)
        sizes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in described}
        # Channels, height and width, where they are fixed.
        self._maps = {name: s[1:] for name, s in sizes.items() if len(s) == 4 and min(s[1:]) > 0}
        self._in_rows: dict[str, tuple[str, int]] = {}  # the name of that form, and its width
        self._only_in_rows: set[str] = set()
        self._nodes: list[NodeProto] = []
        self._numbers = itertools.count()

    def rewrite(self) -> int:
        graph, count = self._graph, 0
        if any(a.HasField("g") for node in graph.node for a in node.attribute):
            return 0  # a branch or a loop may read any tensor, without naming it as an input
        for node in graph.node:
            if node.op_type == "Conv" and self._as_product(node):
                count += 1
            elif not self._as_elementwise(node):
                for name in node.input:
                    self._restore(name)
                self._nodes.append(node)
        for output in graph.output:
            self._restore(output.name)
        read = {name for node in self._nodes for name in node.input}
        read |= {value.name for value in (*graph.input, *graph.output)}
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]
        graph.ClearField("value_info")
        return count

    def _as_product(self, conv: "NodeProto") -> bool:
        from onnx import helper, numpy_helper

        x, y = conv.input[0], conv.output[0]
        given = {a.name: helper.get_attribute_value(a) for a in conv.attribute}
        parameters = [name for name in conv.input[1:] if name]
        if not (x in self._maps and y in self._maps and set(parameters) <= self._weights.keys()):
            return False
        (channels, *size), (filters, *output_size) = self._maps[x], self._maps[y]
        pixels, outputs = size[0] * size[1], output_size[0] * output_size[1]
        is_plain = given.get("group", 1) == 1 and given.get("auto_pad", b"NOTSET") == b"NOTSET"
        if not is_plain or pixels > _MOST_PIXELS or outputs > (pixels if self._batched else 1):
            return False
        weight, *bias = (numpy_helper.to_array(self._weights[name]) for name in parameters)
        links = _links(size, output_size, weight.shape[2:], given)
        if not links:
            return False
        read = sorted({pixel for _, pixel, _ in links})
        if links == [(pixel, pixel, (0, 0)) for pixel in range(pixels)] and outputs == pixels:
            rows, matrix = self._rows(x, channels), weight[:, :, 0, 0]
        else:
            dense = np.zeros((outputs, filters, len(read), channels), weight.dtype)
            for output, pixel, tap in links:
                dense[output, :, read.index(pixel)] = weight[:, :, *tap]
            matrix = dense.reshape(outputs * filters, -1)
            bias = [np.tile(each, outputs) for each in bias]
            if len(read) < pixels:
                by_pixel = self._reshaped(self._rows(x, channels), pixels, channels)
                kept = self._add(
                    "Gather", [by_pixel, self._constant(np.array(read, np.int64))], axis=1
                )
                rows = self._reshaped(kept, matrix.shape[1])
            else:
                rows = self._rows(x, matrix.shape[1])
        # The weight's name still says which layer it is.
        stored = [self._constant(matrix, conv.input[1]), *map(self._constant, bias)]
        self._note_rows(y, self._add("Gemm", [rows, *stored], conv, transB=1), len(matrix))
        return True

    def _as_elementwise(self, node: "NodeProto") -> bool:
        output = node.output[0]
        alike = all(self._maps.get(name, ()) == self._maps.get(output) for name in node.input)
        ready = [name for name in node.input if name in self._only_in_rows]
        if node.op_type not in _ELEMENTWISE or not (alike and ready):
            return False
        if not all(name in self._in_rows for name in node.input):
            return False
        width = self._in_rows[ready[0]][1]
        result = self._add(node.op_type, [self._rows(name, width) for name in node.input], node)
        self._nodes[-1].attribute.extend(node.attribute)
        self._note_rows(output, result, width)
        return True

    def _note_rows(self, name: str, rows: str, width: int) -> None:
        self._in_rows[name] = rows, width
        self._only_in_rows.add(name)

    def _rows(self, name: str, width: int) -> str:
        if name not in self._in_rows:
            is_one_pixel = self._maps[name][1:] == [1, 1]
            last = name if is_one_pixel else self._add("Transpose", [name], perm=[0, 2, 3, 1])
            self._in_rows[name] = self._reshaped(last, width), width
        rows, present = self._in_rows[name]
        return rows if present == width else self._reshaped(rows, width)

    def _restore(self, name: str) -> None:
        if name in self._only_in_rows:
            self._only_in_rows.remove(name)
            (rows, _), (channels, height, width) = self._in_rows[name], self._maps[name]
            if height == width == 1:
                self._reshaped(rows, channels, 1, 1)
            else:
                last = self._reshaped(rows, height, width, channels)
                self._add("Transpose", [last], perm=[0, 3, 1, 2])
            self._nodes[-1].output[0] = name

    def _reshaped(self, name: str, *sizes: int) -> str:
        return self._add("Reshape", [name, self._constant(np.array([-1, *sizes], np.int64))])

    def _constant(self, array: np.ndarray, layer: str = "") -> str:
        from onnx import numpy_helper

        name = f"tiny_maps_{next(self._numbers)}{RENAMED}{layer}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _add(
        self, op: str, inputs: list[str], replaces: "NodeProto | None" = None, **attributes: Any
    ) -> str:
        from onnx import helper

        name = f"tiny_maps_{next(self._numbers)}"
        node = helper.make_node(
            op, inputs, [name], (replaces and replaces.name) or name, **attributes
        )
        node.metadata_props.extend(replaces.metadata_props if replaces else [])
        self._nodes.append(node)
        return name


def _links(
    size: list[int], output_size: list[int], kernel: tuple[int, ...], given: dict[str, Any]
) -> list[tuple[int, int, tuple[int, int]]]:
    """Each output pixel, input pixel and the tap between them. Pixels are numbered by rows."""
    strides, gaps = given.get("strides", (1, 1)), given.get("dilations", (1, 1))
    pads = given.get("pads", (0, 0))
    down, across = (
        [
            (output, at, tap)
            for output in range(output_size[axis])
            for tap in range(kernel[axis])
            if 0 <= (at := output * strides[axis] - pads[axis] + tap * gaps[axis]) < size[axis]
        ]
        for axis in (0, 1)
    )
    return [
        (row * output_size[1] + column, y * size[1] + x, (i, j))
        for (row, y, i), (column, x, j) in itertools.product(down, across)
    ]
