"""ONNX Runtime, on the CPU and on CUDA."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch

from hotlap.engines import onnx_files
from hotlap.engines.session import ON_THE_CPU, Kernel, Session, Setup, as_array
from hotlap.engines.shapes import Tensors
from hotlap.errors import HotlapError
from hotlap.machine import devices

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

_PRODUCT = re.compile(r"Conv|MatMul|Gemm|LSTM|GRU|Attention")
_INTEGER = re.compile(r"^Q|Integer|^DynamicQuantize")
# What the runtime's rewrites add to a node's name.
_ADDED = re.compile(r"^fused |(_nchwc|_token_\d+|_quant\w*|/\w+Fusion/?\w*)+$")


def import_runtime() -> ModuleType:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    runtime: ModuleType = onnxruntime
    return runtime


def operator_threads(threads: int, streams: int) -> int:
    """Each stream's own thread works too."""
    return max(1, threads - streams + 1)


class OnnxRuntime(Session):
    title = "ONNX Runtime"
    kind = "onnx"
    packages = ("onnxruntime",)
    extra = "onnx"
    takes: ClassVar = ON_THE_CPU

    @classmethod
    def why_not_on(cls, device: str) -> str | None:
        if device not in PROVIDERS:
            return f"ONNX Runtime is not set up for {device}"
        if device == "cuda" and PROVIDERS[device] not in import_runtime().get_available_providers():
            return "this ONNX Runtime is built without CUDA: pip install onnxruntime-gpu"
        return None

    def __init__(self, path: Path, setup: Setup, example: Tensors | None = None) -> None:
        super().__init__(path, setup)
        self._provider = PROVIDERS[setup.device.type]
        self._session = self._open()
        self._inputs = [given.name for given in self._session.get_inputs()]
        self.shapes = [given.shape for given in self._session.get_inputs()]
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._streams = ThreadPoolExecutor(setup.streams) if setup.streams > 1 else None

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        if self.setup.device.type == "cuda":
            return self._run_on_cuda(tensors)
        arrays = self._session.run(self._outputs, self._feed(tensors))
        return list(map(torch.from_numpy, arrays))

    def run_pieces(self, pieces: Sequence[Tensors]) -> list[list[torch.Tensor]]:
        return list((self._streams.map if self._streams else map)(self.run, pieces))

    def described(self) -> str:
        return f"{self._provider}, threads: {self.threads}"

    def kernels(self, tensors: Tensors, runs: int) -> list[Kernel]:
        with tempfile.TemporaryDirectory(prefix="hotlap-") as folder:
            session = self._open(profile_to=Path(folder, "profile"))
            for _ in range(runs + 1):
                session.run(self._outputs, self._feed(tensors))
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
        settings = {"device_id": device.index or 0} if device.type == "cuda" else {}
        session = runtime.InferenceSession(str(self.path), options, [(self._provider, settings)])
        if session.get_providers()[0] != self._provider:
            raise HotlapError(f"ONNX Runtime could not start {self._provider}, and fell back")
        session.disable_fallback()
        return session

    def _feed(self, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(self._inputs, map(as_array, tensors), strict=True))

    def _run_on_cuda(self, tensors: Tensors) -> list[torch.Tensor]:
        device = self.setup.device
        index, binding = device.index or 0, self._session.io_binding()
        inputs = [tensor.detach().to(device).contiguous() for tensor in tensors]
        for name, tensor in zip(self._inputs, inputs, strict=True):
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            binding.bind_input(name, "cuda", index, dtype, list(tensor.shape), tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, "cuda", index)
        devices.synchronize(device)  # the runtime has a stream of its own
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return [torch.from_dlpack(output) for output in binding.get_outputs()]
