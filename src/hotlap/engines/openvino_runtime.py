"""OpenVINO, on the CPU."""

from collections import defaultdict
from pathlib import Path
from typing import Any, ClassVar

import torch

from hotlap.engines.session import Kernel, Session, Setup
from hotlap.engines.shapes import Tensors, require_fit

_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")


class OpenVino(Session):
    """Compiled for the first shapes that it meets, which is faster, and for others if needed."""

    title = "OpenVINO"
    kind = "openvino"
    packages = ("openvino",)
    extra = "openvino"
    takes: ClassVar = {"int8": ("static", "dynamic"), "amp": ("bf16",)}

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
        self._requests: dict[bool, Any] = {}

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        shapes = [tensor.shape for tensor in tensors]
        if self._first is None:
            require_fit(self.shapes, tensors)
            self._first = shapes
        fixed = shapes == self._first
        if fixed not in self._requests:
            self._compiled = self._compile(tensors if fixed else None)
            self._requests[fixed] = self._compiled.create_infer_request()
            self.preparations += 1
        request = self._requests[fixed]
        arrays = request.infer([tensor.numpy(force=True) for tensor in tensors], share_inputs=True)
        return [torch.from_numpy(array) for array in arrays.to_tuple()]

    def described(self) -> str:
        precision = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        threads = self._compiled.get_property("INFERENCE_NUM_THREADS")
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
        return self._core.compile_model(model, "CPU", settings | more)
