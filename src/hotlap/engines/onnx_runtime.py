"""ONNX Runtime, on the CPU and on CUDA."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch

from hotlap.basics.temporary import TemporaryFolder
from hotlap.engines import onnx_files
from hotlap.engines.session import ON_THE_CPU, Kernel, Session, Setup, as_array
from hotlap.engines.shapes import Tensors
from hotlap.errors import HotlapError
from hotlap.machine import devices

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

# The first version whose outputs can become tensors without numpy, which has no GPU and no bf16.
_WITH_DLPACK = (1, 26)
_ONNX_BFLOAT16 = 16
# The first run of a shape allocates piece by piece, and the second one block for all the pieces.
_ALLOCATING_RUNS = 2
_GET_CUDA_BUILD = (
    'pip uninstall onnxruntime onnxruntime-gpu, then pip install ".[onnx-gpu]" in the hotlap folder'
)

_PRODUCT = re.compile(r"Conv|MatMul|Gemm|LSTM|GRU|Attention")
_INTEGER = re.compile(r"^Q|Integer|^DynamicQuantize")
# What the runtime's rewrites add to a node's name.
_ADDED = re.compile(r"^fused |(_nchwc|_token_\d+|_quant\w*|/\w+Fusion/?\w*)+$")


def import_runtime() -> ModuleType:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    runtime: ModuleType = onnxruntime
    return runtime


def _has_dlpack() -> bool:
    return tuple(map(int, import_runtime().__version__.split(".")[:2])) >= _WITH_DLPACK


def operator_threads(threads: int, streams: int) -> int:
    """Each stream's own thread works too."""
    return max(1, threads - streams + 1)


class OnnxRuntime(Session):
    title = "ONNX Runtime"
    kind = "onnx"
    packages = ("onnxruntime",)
    extra = "onnx"
    takes: ClassVar = ON_THE_CPU | {"tf32": ("on",)}

    @classmethod
    def extra_for(cls, device: str) -> str:
        return "onnx-gpu" if device == "cuda" else cls.extra

    @classmethod
    def why_not_on(cls, device: str) -> str | None:
        if device not in PROVIDERS:
            return f"ONNX Runtime is not set up for {device}"
        if device == "cuda" and PROVIDERS[device] not in import_runtime().get_available_providers():
            return f"this ONNX Runtime is built without CUDA: {_GET_CUDA_BUILD}"
        if device == "cuda" and not _has_dlpack():
            return f"on CUDA, ONNX Runtime must be 1.26 or newer: {_GET_CUDA_BUILD}"
        return None

    def __init__(self, path: Path, setup: Setup, example: Tensors | None = None) -> None:
        super().__init__(path, setup)
        self._provider = PROVIDERS[setup.device.type]
        self._on_cuda = setup.device.type == "cuda"
        with self.memory.counting():
            self._session = self._open()
        self._inputs = [given.name for given in self._session.get_inputs()]
        self.shapes = [given.shape for given in self._session.get_inputs()]
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._streams = ThreadPoolExecutor(setup.streams) if setup.streams > 1 else None
        self._runs: Counter[tuple[torch.Size, ...]] = Counter()
        ends = [*self._session.get_inputs(), *self._session.get_outputs()]
        self._binds = self._on_cuda or any(end.type == "tensor(bfloat16)" for end in ends)
        if self._binds and not _has_dlpack():
            raise HotlapError("bf16 inputs and outputs need ONNX Runtime 1.26 or newer")

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        if self._on_cuda:
            shapes = tuple(tensor.shape for tensor in tensors)
            self._runs[shapes] += 1
            if self._runs[shapes] <= _ALLOCATING_RUNS:
                with self.memory.counting():
                    return self._run_in(self._session, tensors)
        return self._run_in(self._session, tensors)

    def run_pieces(self, pieces: Sequence[Tensors]) -> list[list[torch.Tensor]]:
        return list((self._streams.map if self._streams else map)(self.run, pieces))

    def described(self) -> str:
        if self._on_cuda:
            used = self._session.get_provider_options()[self._provider].get("use_tf32")
            return f"{self._provider}, TF32 {'off' if used == '0' else 'on'}"
        return f"{self._provider}, threads: {self.threads}"

    def kernels(self, tensors: Tensors, runs: int) -> list[Kernel]:
        with TemporaryFolder() as folder:
            session = self._open(profile_to=Path(folder, "profile"))
            for _ in range(runs + 1):
                self._run_in(session, tensors)
            events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
        warm = min(e["ts"] + e["dur"] for e in events if e["name"] == "model_run")
        seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        for event in events:
            if event["name"].endswith("_kernel_time") and event["ts"] >= warm:
                name = event["name"].removesuffix("_kernel_time")
                seconds[name, event["args"]["op_name"]] += event["dur"] / 1e6 / runs
        return [
            Kernel(
                name,
                type_,
                [name, _ADDED.sub("", name)],
                spent,
                is_product=bool(_PRODUCT.search(type_)),
                is_integer=bool(_INTEGER.search(type_)),
                # It times nodes on the host, and its wheels are built without CUDA's profiler.
                launch_only=self._on_cuda,
            )
            for (name, type_), spent in seconds.items()
        ]

    def save(self, path: Path) -> list[Path]:
        return onnx_files.copy(self.path, path)

    def _open(self, profile_to: Path | None = None) -> Any:
        runtime, device = import_runtime(), self.setup.device
        options = runtime.SessionOptions()
        options.intra_op_num_threads = operator_threads(self.threads, self.setup.streams)
        options.log_severity_level = 4  # errors arrive as exceptions
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        for_cuda = {"device_id": device.index or 0, "use_tf32": int(self.setup.tf32)}
        settings = for_cuda if self._on_cuda else {}
        session = runtime.InferenceSession(str(self.path), options, [(self._provider, settings)])
        if session.get_providers()[0] != self._provider:
            raise HotlapError(f"ONNX Runtime could not start {self._provider}, and fell back")
        session.disable_fallback()
        return session

    def _run_in(self, session: Any, tensors: Tensors) -> list[torch.Tensor]:
        if self._binds:
            return self._run_bound(session, tensors)
        feed = dict(zip(self._inputs, map(as_array, tensors), strict=True))
        return list(map(torch.from_numpy, session.run(self._outputs, feed)))

    def _run_bound(self, session: Any, tensors: Tensors) -> list[torch.Tensor]:
        """On the tensors' own memory, with no numpy array in between."""
        device, binding = self.setup.device, session.io_binding()
        place = device.type, device.index or 0
        inputs = [tensor.detach().to(device).contiguous() for tensor in tensors]
        for name, tensor in zip(self._inputs, inputs, strict=True):
            element = _element_type(tensor.dtype)
            binding.bind_input(name, *place, element, list(tensor.shape), tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, *place)
        devices.synchronize(device)  # the runtime has a stream of its own
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(map(_as_tensor, binding.get_outputs()))


def _element_type(dtype: torch.dtype) -> object:
    return _ONNX_BFLOAT16 if dtype == torch.bfloat16 else torch.empty(0, dtype=dtype).numpy().dtype


def _as_tensor(value: Any) -> torch.Tensor:
    tensor = torch.from_dlpack(value)
    # Version 1.26 hands booleans over as bytes.
    return tensor.view(torch.bool) if value.data_type() == "tensor(bool)" else tensor
