"""Saved models, and what engines make of them. The rules in `schema` hold here too."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from hotlap.recipe import Value
from hotlap.results.training import Score
from hotlap.stats.speedup import Speedup

FileKind: TypeAlias = Literal["onnx", "pt2", "torchscript", "openvino", "tensorrt"]


class Arguments(Struct, kw_only=True):
    """Of the model's `forward`, for calls that differ in form from the one that was exported."""

    positional: list[str]
    # The values that are the same as leaving an argument out.
    defaults: dict[str, list[Any]]
    # Likewise a tensor in the shape of `input_ids` that is full of this number.
    fillers: dict[str, int] = {}


class Pretrained(Struct, kw_only=True):
    """A Hugging Face model. A class has its full name, or "" if it isn't transformers' own."""

    model_class: str
    config_class: str
    output_class: str = ""
    # JSON as text, since a config may hold infinities.
    config: str
    generation_config: str = ""
    attention: str = ""
    # The file of its weights, where it is saved beside an exported graph.
    weights: str = ""


class Artifact(Struct, kw_only=True):
    """A saved inference model, and what is needed to call it."""

    file: str
    # "safetensors" is a `pretrained` model, to which the recipe is applied when it loads.
    kind: FileKind | Literal["safetensors"]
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
    dtype: str = ""
    arguments: Arguments | None = None
    pretrained: Pretrained | None = None

    @property
    def files(self) -> list[str]:
        weights = self.pretrained and self.pretrained.weights
        return [self.file, *self.extra_files, *([weights] if weights else [])]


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
