"""ONNX Runtime on the CPU and on CUDA, with torch tensors in and out."""

import os
from pathlib import Path
from types import ModuleType

import torch

from hotlap.engines.shapes import Tensors, fits, require_fit
from hotlap.errors import HotlapError
from hotlap.machine import devices, limits

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def import_runtime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    runtime: ModuleType = onnxruntime
    return runtime


class Session:
    def __init__(self, path: Path, device: torch.device, threads: int | None) -> None:
        runtime = import_runtime()
        self.path, self.device = path, device
        # Left alone, the runtime counts the host's cores and ignores container limits.
        self.threads = threads or min(torch.get_num_threads(), limits.usable_cores())
        options = runtime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3
        self.provider = PROVIDERS[device.type]
        settings = {"device_id": device.index or 0} if device.type == "cuda" else {}
        self._session = runtime.InferenceSession(str(path), options, [(self.provider, settings)])
        if self._session.get_providers()[0] != self.provider:
            raise HotlapError(f"ONNX Runtime could not start {self.provider}, and fell back")
        self._session.disable_fallback()
        self._shapes = {given.name: given.shape for given in self._session.get_inputs()}
        self._outputs = [output.name for output in self._session.get_outputs()]

    def accepts(self, tensors: Tensors) -> bool:
        return fits(self._shapes.values(), tensors)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        try:
            return self._run_on_cuda(tensors) if self.device.type == "cuda" else self._run(tensors)
        except Exception:
            require_fit(self._shapes.values(), tensors)
            raise

    def _run(self, tensors: Tensors) -> list[torch.Tensor]:
        feed = {name: t.numpy(force=True) for name, t in zip(self._shapes, tensors, strict=True)}
        return [torch.from_numpy(array) for array in self._session.run(self._outputs, feed)]

    def _run_on_cuda(self, tensors: Tensors) -> list[torch.Tensor]:
        index = self.device.index or 0
        binding = self._session.io_binding()
        inputs = [tensor.detach().to(self.device).contiguous() for tensor in tensors]
        for name, tensor in zip(self._shapes, inputs, strict=True):
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            binding.bind_input(name, "cuda", index, dtype, list(tensor.shape), tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, "cuda", index)
        devices.synchronize(self.device)  # the runtime has a stream of its own
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return [torch.from_dlpack(output) for output in binding.get_outputs()]
