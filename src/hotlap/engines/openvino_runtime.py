"""OpenVINO, on the CPU."""

import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from hotlap.engines.session import ON_THE_CPU, Kernel, Session, Setup, as_array
from hotlap.engines.shapes import Tensors, require_fit

_TELEMETRY = "openvino_telemetry"
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")
# Up to this size, copying inputs into a request costs less than pointing it to new ones.
_MOST_COPIED_BYTES = 2**19


@cache
def _openvino() -> Any:
    """Importing it sends an event, and its telemetry package has no opt-out before 2026.5.

    Where it can't import that package, it uses a stub.
    """
    hidden = sys.modules.pop(_TELEMETRY, None)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update({_TELEMETRY: hidden} if hidden else {})
    return openvino


@cache
def _core() -> Any:
    """One that is never freed. Each Core swaps in a signal stack of its own, and freeing them out
    of order, or on another thread, leaves an unmapped one: the next signal is then a segfault."""
    return _openvino().Core()


class _Request:
    """One inference at a time, on torch tensors."""

    def __init__(self, compiled: Any) -> None:
        self.inner = compiled.create_infer_request()
        self._share = partial(_openvino().Tensor, shared_memory=True)
        self._types = [given.element_type.to_dtype() for given in compiled.inputs]
        self._buffers = self._results = None
        if all(port.partial_shape.is_static for port in (*compiled.inputs, *compiled.outputs)):
            self._results = [tensor.data for tensor in self.inner.output_tensors]
            if sum(tensor.byte_size for tensor in self.inner.input_tensors) <= _MOST_COPIED_BYTES:
                self._buffers = [tensor.data for tensor in self.inner.input_tensors]

    def give(self, tensors: Tensors) -> None:
        if self._buffers:
            for buffer, tensor in zip(self._buffers, tensors, strict=True):
                buffer[...] = as_array(tensor)
            return
        self._shared = {  # kept until the request has read them
            index: self._share(np.asarray(as_array(tensor), dtype, order="C"))
            for index, (tensor, dtype) in enumerate(zip(tensors, self._types, strict=True))
        }
        self.inner.set_input_tensors(self._shared)

    def take(self) -> list[torch.Tensor]:
        results = self._results or [tensor.data for tensor in self.inner.output_tensors]
        return [torch.from_numpy(result.copy()) for result in results]


class OpenVino(Session):
    """Compiled for the first shapes that it meets, which is faster, and for others if needed."""

    title = "OpenVINO"
    kind = "openvino"
    packages = ("openvino",)
    extra = "openvino"
    takes: ClassVar = ON_THE_CPU | {"amp": ("bf16",)}

    @classmethod
    def why_not_on(cls, device: str) -> str | None:
        return None if device == "cpu" else "OpenVINO runs on the CPU here: add --device cpu"

    def __init__(self, path: Path, setup: Setup, example: Tensors | None = None) -> None:
        super().__init__(path, setup)
        self._model = _core().read_model(path)
        self.shapes = [
            [size.get_length() if size.is_static else None for size in given.partial_shape]
            for given in self._model.inputs
        ]
        self._first: list[torch.Size] | None = None
        # Both by whether they are for the first shapes.
        self._compiled: dict[bool, Any] = {}
        self._requests: defaultdict[bool, list[_Request]] = defaultdict(list)
        self._in_use = threading.Lock()  # a server may call one model from many threads

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        with self._in_use:
            request = self._request(tensors, 0)
            request.give(tensors)
            request.inner.infer(share_outputs=True)
            return request.take()

    def run_pieces(self, pieces: Sequence[Tensors]) -> list[list[torch.Tensor]]:
        with self._in_use:
            requests = [self._request(piece, index) for index, piece in enumerate(pieces)]
            for request, piece in zip(requests, pieces, strict=True):
                request.give(piece)
            for request in requests:
                request.inner.start_async()
            for request in requests:
                request.inner.wait()
            return [request.take() for request in requests]

    def described(self) -> str:
        compiled = self._compiled[True]
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        threads = compiled.get_property("INFERENCE_NUM_THREADS")
        return f"OpenVINO on the CPU, {precision}, threads: {threads}"

    def kernels(self, tensors: Tensors, runs: int) -> list[Kernel]:
        compiled = self._compile(tensors, PERF_COUNT=True)
        request = compiled.create_infer_request()
        for _ in range(runs + 1):
            request.infer(list(map(as_array, tensors)))
        seconds: defaultdict[str, float] = defaultdict(float)
        for node in request.profiling_info:  # each is a mean over the runs
            if node.status == node.Status.EXECUTED:
                seconds[node.node_name] += node.real_time.total_seconds()
        kernels = []
        for node in compiled.get_runtime_model().get_ordered_ops():
            about = {key: value.astype(str) for key, value in node.get_rt_info().items()}
            is_product = about["layerType"] in _PRODUCTS
            if node.friendly_name in seconds or is_product:
                names = about["originalLayersNames"].split(",")
                kernels.append(
                    Kernel(
                        node.friendly_name,
                        f"{about['layerType']} ({about['runtimePrecision']})",
                        [*names, *(name.rpartition("/")[0] for name in names)],
                        seconds[node.friendly_name],
                        is_product,
                        is_integer=about["runtimePrecision"] in ("i8", "u8"),
                    )
                )
        return kernels

    def save(self, path: Path) -> list[Path]:
        # By default it would round the weights to fp16, which is not the model that was checked.
        _openvino().save_model(self._model, path, compress_to_fp16=False)
        return [path.with_suffix(".bin")]

    def _request(self, tensors: Tensors, number: int) -> _Request:
        shapes = [tensor.shape for tensor in tensors]
        fixed = self._first in (None, shapes)
        if fixed not in self._compiled:
            require_fit(self.shapes, tensors)  # a fixed size's buffer would broadcast a size of 1
            self._compiled[fixed] = self._compile(tensors if fixed else None)
            self._first = self._first or shapes
            self.preparations += 1
        requests = self._requests[fixed]
        while len(requests) <= number:
            requests.append(_Request(self._compiled[fixed]))
        return requests[number]

    def _compile(self, fixed_for: Tensors | None, **more: object) -> Any:
        model = self._model.clone()
        if fixed_for is not None:
            model.reshape({index: list(tensor.shape) for index, tensor in enumerate(fixed_for)})
        settings = {
            # Left alone it computes in bf16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": self.setup.settings.get("amp", "f32"),
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": True,  # or it could use fewer threads than were asked for
        }
        if self.setup.streams > 1:
            settings["NUM_STREAMS"] = self.setup.streams
        return _core().compile_model(model, "CPU", settings | more)
