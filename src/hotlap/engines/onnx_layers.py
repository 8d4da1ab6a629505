"""Which PyTorch layers the nodes of an ONNX file, and an engine's kernels, came from."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hotlap.engines.onnx_files import read_graph
from hotlap.engines.session import Kernel
from hotlap.results.models import Node

if TYPE_CHECKING:
    from onnx import NodeProto

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# A rewritten weight has this before the name of the one that it was made from.
RENAMED = "/of/"
_SCOPES = "pkg.torch.onnx.name_scopes"
# An engine may name a kernel after the last of this many nodes that it fused.
_MOST_FUSED = 4


class Layers:
    def __init__(self, path: Path) -> None:
        graph = read_graph(path)
        self._weights = {tensor.name for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._by_name = self._makers | {node.name: node for node in graph.node if node.name}
        self.products = [node for node in graph.node if node.op_type in PRODUCTS]

    def of_node(self, node: "NodeProto") -> list[str]:
        """A convolution with batch norm folded in is marked as the norm's, but keeps its weight."""
        weights = [n.rpartition(RENAMED)[2] for n in node.input[1:2] if n in self._weights]
        owners = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        for entry in node.metadata_props:
            if entry.key == _SCOPES:
                with suppress(ValueError, SyntaxError, TypeError):
                    owners += ast.literal_eval(entry.value)[-2:-1]
        # Exports are of a wrapper that holds the user's module as `model`.
        paths = ("" if owner == "model" else str(owner).removeprefix("model.") for owner in owners)
        return list(dict.fromkeys(paths))

    def row(self, kernel: Kernel) -> Node:
        nodes = [self._by_name[name] for name in kernel.sources if name in self._by_name]
        if kernel.is_product and nodes and not any(node.op_type in PRODUCTS for node in nodes):
            nodes = self._back_to_product(nodes[0])
        paths = list(dict.fromkeys(path for node in nodes for path in self.of_node(node)))
        innermost = [
            path
            for path in paths
            if not any(other.startswith(f"{path}.") or (other and not path) for other in paths)
        ]
        return Node(
            name=kernel.name,
            type=kernel.type,
            layers=innermost,
            seconds=kernel.seconds,
            launch_only=kernel.launch_only,
        )

    def _back_to_product(self, last: "NodeProto") -> list["NodeProto"]:
        """The shortest chain of nodes from a product to `last`."""
        chains = [[last]]
        for chain in chains:
            if chain[0].op_type in PRODUCTS:
                return chain
            if len(chain) < _MOST_FUSED:
                chains += [[self._makers[n], *chain] for n in chain[0].input if n in self._makers]
        return [last]
