"""Saved models, and what engines make of them. The rules in `schema` hold here too."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from hotlap.recipe import Value
from hotlap.results.training import Score
from hotlap.stats.speedup import Speedup

FileKind: TypeAlias = Literal["onnx", "pt2", "torchscript", "openvino", "tensorrt"]


class Artifact(Struct, kw_only=True):
    """A saved inference model, and what is needed to call it."""

    file: str
    kind: FileKind
    device: str
    recipe: dict[str, Value]
    signature: dict[str, Any] | None = None
    # Of a trace: the input sizes that it is right for, with None for any size.
    shapes: list[list[int | None]] | None = None
    extra_files: list[str] = []
    # Conditions on the inputs' sizes that exporting relied on, such as `input0.shape[1] <= 64`.
    bounds: list[str] = []
    # On how much of the user's data the file was compared with PyTorch.
    coverage: str = ""

    @property
    def files(self) -> list[str]:
        return [self.file, *self.extra_files]


class Footprint(Struct, kw_only=True):
    """`kernels` counts the convolutions and matrix products that the engine really runs."""

    file_bytes: int
    kernels: int = 0
    integer_kernels: int = 0


class SavedModel(Struct, kw_only=True):
    """How a file behaved when it was loaded again; or, without an artifact, why there is none."""

    name: str
    artifact: Artifact | None = None
    reason: str = ""
    footprint: Footprint | None = None
    # Against PyTorch, for each batch size that was checked.
    errors: dict[int, float] = {}
    score: Score | None = None


class Node(Struct, kw_only=True):
    """A node of an engine's own graph, with its time per step and the layers it came from."""

    name: str
    type: str
    layers: list[str]
    seconds: float
    # Whether `seconds` is only how long the host took to launch it on a GPU.
    launch_only: bool = False


class Inference(Struct, kw_only=True):
    """The inference speed of a variant that was trained."""

    batch_size: int
    seconds: float
    peak_bytes: int | None
    speedup: Speedup | None
