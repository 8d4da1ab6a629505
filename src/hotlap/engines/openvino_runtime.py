"""OpenVINO, on the CPU."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from hotlap.engines.session import ON_THE_CPU, Kernel, Session, Setup
from hotlap.engines.shapes import Tensors, require_fit

_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")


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
        import openvino

        super().__init__(path, setup)
        self._core = openvino.Core()
        self._model = self._core.read_model(path)
        self.shapes = [
            [size.get_length() if size.is_static else None for size in given.partial_shape]
            for given in self._model.inputs
        ]
        self._first: list[torch.Size] | None = None
        # Both by whether they are for the first shapes.
        self._compiled: dict[bool, Any] = {}
        self._requests: defaultdict[bool, list[Any]] = defaultdict(list)
        self._share = partial(openvino.Tensor, shared_memory=True)
        self._types = [given.element_type.to_dtype() for given in self._model.inputs]

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        request = self._request(tensors, 0)
        inputs = self._inputs(tensors)  # kept until the request has read them
        request.set_input_tensors(inputs)  # `infer` takes longer to sort out its own arguments
        request.infer(share_inputs=True, share_outputs=True)
        return _outputs(request)

    def run_pieces(self, pieces: Sequence[Tensors]) -> list[list[torch.Tensor]]:
        requests = [self._request(piece, index) for index, piece in enumerate(pieces)]
        inputs = list(map(self._inputs, pieces))
        for request, given in zip(requests, inputs, strict=True):
            request.set_input_tensors(given)
        for request in requests:
            request.start_async()
        for request in requests:
            request.wait()
        return list(map(_outputs, requests))

    def described(self) -> str:
        compiled = self._compiled[True]
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        threads = compiled.get_property("INFERENCE_NUM_THREADS")
        return f"OpenVINO on the CPU, {precision}, threads: {threads}"

    def kernels(self, tensors: Tensors, runs: int) -> list[Kernel]:
        compiled = self._compile(tensors, PERF_COUNT=True)
        request = compiled.create_infer_request()
        for _ in range(runs + 1):
            request.infer([tensor.numpy(force=True) for tensor in tensors])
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
        import openvino

        # By default it would round the weights to fp16, which is not the model that was checked.
        openvino.save_model(self._model, path, compress_to_fp16=False)
        return [path.with_suffix(".bin")]

    def _request(self, tensors: Tensors, number: int) -> Any:
        shapes = [tensor.shape for tensor in tensors]
        if self._first is None:
            require_fit(self.shapes, tensors)
            self._first = shapes
        fixed = shapes == self._first
        if fixed not in self._compiled:
            self._compiled[fixed] = self._compile(tensors if fixed else None)
            self.preparations += 1
        requests = self._requests[fixed]
        while len(requests) <= number:
            requests.append(self._compiled[fixed].create_infer_request())
        return requests[number]

    def _inputs(self, tensors: Tensors) -> dict[int, Any]:
        return {
            index: self._share(np.asarray(tensor.numpy(force=True), dtype, order="C"))
            for index, (tensor, dtype) in enumerate(zip(tensors, self._types, strict=True))
        }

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
        return self._core.compile_model(model, "CPU", settings | more)


def _outputs(request: Any) -> list[torch.Tensor]:
    return [torch.from_numpy(tensor.data.copy()) for tensor in request.output_tensors]
