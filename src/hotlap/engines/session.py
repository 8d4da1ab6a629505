"""What an engine is: a model file, opened, with torch tensors in and out."""

import importlib.util
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from hotlap.engines import onnx_files
from hotlap.engines.shapes import Tensors, fits, require_fit
from hotlap.engines.signature import WrongCall
from hotlap.engines.size_bounds import why_outside
from hotlap.errors import HotlapError, not_installed
from hotlap.machine import devices, limits
from hotlap.machine.environment import package_versions
from hotlap.recipe import Value
from hotlap.results.models import FileKind, Footprint

# Both runtimes read these when they are imported, which the ONNX exporter may do too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# What both CPU engines carry out.
ON_THE_CPU = {"int8": ("static", "dynamic"), "dead_taps": ("on",), "streams": (), "split": ()}
# These extras install `onnxruntime`, which overwrites the files of `onnxruntime-gpu`.
_WITH_CPU_BUILD = ("onnx", "openvino")


@dataclass(frozen=True)
class Setup:
    device: torch.device
    threads: int | None = None
    # The recipe's settings that the engine carries out itself.
    settings: Mapping[str, Value] = field(default_factory=dict)
    # Of the calls so far, for an engine that must know their range.
    shapes_seen: Sequence[Sequence[torch.Size]] = ()

    @property
    def streams(self) -> int:
        return int(self.settings.get("streams", 1))

    @property
    def tf32(self) -> bool:
        """Left alone both CUDA engines round to TF32, but an engine by itself counts as exact."""
        return self.settings.get("tf32") == "on"


def piece_size(settings: Mapping[str, Value], batch_size: int) -> int:
    """How many samples go through the model together."""
    each = math.ceil(batch_size / int(settings.get("streams", 1)))
    return min(each, int(settings.get("split", each)))


class Kernel(NamedTuple):
    """A node of the graph that the engine really runs."""

    name: str
    type: str
    # Names of the ONNX nodes or tensors that it may have come from.
    sources: Sequence[str]
    seconds: float
    # A convolution or a matrix product.
    is_product: bool
    is_integer: bool
    # Whether `seconds` is only how long the host took to launch it.
    launch_only: bool = False


class Session:
    """Opens an ONNX file, or a file of the engine's own `kind`."""

    title: ClassVar[str]
    kind: ClassVar[FileKind]
    packages: ClassVar[tuple[str, ...]]
    extra: ClassVar[str]
    # For each knob that it can carry out, the values; none are listed for a number.
    takes: ClassVar[Mapping[str, tuple[str, ...]]]
    # Whether it needs int8 with a zero point of 0, and half precision written into the file.
    is_strongly_typed: ClassVar[bool] = False

    # For each input. Anything but a number is any size.
    shapes: Sequence[Sequence[object]]

    def __init__(self, path: Path, setup: Setup, example: Tensors | None = None) -> None:
        """`example` has the shapes to be fastest at."""
        self.path, self.setup = path, setup
        # Left alone, the runtimes count the host's cores and ignore container limits.
        self.threads = setup.threads or min(torch.get_num_threads(), limits.usable_cores())
        self.memory = devices.ForeignMemory(setup.device)
        self.preparations = 1
        # The most pieces that a batch has been run in.
        self.most_pieces = 1
        self._splits = not setup.settings.keys().isdisjoint(("streams", "split"))

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        return why_missing(cls.packages, cls.extra_for(device)) or cls.why_not_on(device)

    @classmethod
    def extra_for(cls, device: str) -> str:
        return cls.extra

    @classmethod
    def why_not_on(cls, device: str) -> str | None:
        raise NotImplementedError

    @cached_property
    def bounds(self) -> list[str]:
        """On the inputs' sizes, from the export. An engine's own file doesn't hold them."""
        return onnx_files.bounds_in(self.path) if self.path.suffix == ".onnx" else []

    def accepts(self, tensors: Tensors) -> bool:
        return fits(self.shapes, tensors) and not why_outside(self.bounds, tensors)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        try:
            return self._run_split(tensors) if self._splits else self.run(tensors)
        except Exception:
            require_fit(self.shapes, tensors)
            self._require_dtypes(tensors)
            raise

    def _require_dtypes(self, tensors: Tensors) -> None:
        declared = onnx_files.inputs_of(self.path) if self.path.suffix == ".onnx" else []
        for wanted, tensor in zip(declared, tensors, strict=False):
            if (given := str(tensor.dtype).removeprefix("torch.")) != wanted.dtype:
                raise WrongCall(f"the model was exported for {wanted.dtype} inputs, not {given}")

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        raise NotImplementedError

    def run_pieces(self, pieces: Sequence[Tensors]) -> list[list[torch.Tensor]]:
        """As many at a time as there are streams."""
        raise NotImplementedError

    def _pieces(self, tensors: Tensors) -> list[Tensors]:
        """An input without the first one's batch dimension goes whole to every piece."""
        count = len(tensors[0]) if tensors[0].ndim else 0
        if not count or isinstance(self.shapes[0][0], int):
            return [tensors]
        size = piece_size(self.setup.settings, count)
        return [
            [t[start : start + size] if t.shape[:1] == (count,) else t for t in tensors]
            for start in range(0, count, size)
        ]

    def _run_split(self, tensors: Tensors) -> list[torch.Tensor]:
        pieces = self._pieces(tensors)
        if len(pieces) == 1:
            return self.run(tensors)
        self.most_pieces = max(self.most_pieces, len(pieces))
        results = self.run_pieces(pieces)
        for piece, outputs in zip(pieces, results, strict=True):
            if any(output.shape[:1] != piece[0].shape[:1] for output in outputs):
                raise HotlapError("the batch can't be split: an output has no row for each sample")
        return list(map(_joined, zip(*results, strict=True)))

    def described(self) -> str:
        """What really runs."""
        raise NotImplementedError

    def kernels(self, tensors: Tensors, runs: int) -> list[Kernel]:
        """From the engine's own profiler, with mean seconds a run."""
        raise NotImplementedError

    def save(self, path: Path) -> list[Path]:
        """Write the engine's own file. Returns the others that belong to it."""
        raise NotImplementedError

    def footprint(self, tensors: Tensors, file_bytes: int) -> Footprint:
        products = [kernel for kernel in self.kernels(tensors, 1) if kernel.is_product]
        integer = sum(kernel.is_integer for kernel in products)
        return Footprint(file_bytes=file_bytes, kernels=len(products), integer_kernels=integer)


def _joined(parts: Tensors) -> torch.Tensor:
    if parts[0].dtype == torch.bfloat16:  # which numpy lacks
        return torch.cat(list(parts))
    # torch.cat would wake PyTorch's threads, which then spin on the engine's cores.
    return torch.from_numpy(np.concatenate(parts))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # forcing is slower, which a small model's call shows
        return tensor.numpy(force=True)


def why_missing(packages: Sequence[str], extra: str) -> str | None:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if not missing:
        return None
    if extra in _WITH_CPU_BUILD and "onnxruntime-gpu" in package_versions():
        return f"{', '.join(missing)} not installed: pip install {' '.join(missing)}"
    return not_installed(", ".join(missing), extra)
