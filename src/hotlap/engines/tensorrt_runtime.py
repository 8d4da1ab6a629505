"""TensorRT. Networks are strongly typed, so the precision is whatever the ONNX file says."""

import json
import re
import threading
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch

from hotlap.basics.files import replacing
from hotlap.engines import shelf
from hotlap.engines.session import Kernel, Session, Setup
from hotlap.engines.shapes import Tensors
from hotlap.engines.signature import WrongCall
from hotlap.errors import HotlapError

# An engine is built for batches from 1 to this, or to twice the example's.
_ROOM = 256
# TensorRT's graph compiler, which takes strongly typed networks, calls a convolution a correlation.
_PRODUCT = re.compile(r"conv|correlation|gemm|matmul|matrixmultiply", re.IGNORECASE)
# Of every address that TensorRT is given. PyTorch's allocations have it, but a slice may not.
_ALIGNMENT = 256
# By TensorRT's names. Its own `nptype` goes through numpy, which has no bf16.
_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


class TensorRt(Session):
    title = "TensorRT"
    kind = "tensorrt"
    packages = ("tensorrt",)
    extra = "tensorrt"
    takes: ClassVar = {"int8": ("static",), "amp": ("fp16",), "tf32": ("on",)}
    is_strongly_typed = True

    @classmethod
    def why_unavailable(cls, device: str) -> str | None:
        return cls.why_not_on(device) or super().why_unavailable(device)

    @classmethod
    def why_not_on(cls, device: str) -> str | None:
        return None if device == "cuda" else "TensorRT needs a CUDA GPU"

    def __init__(self, path: Path, setup: Setup, example: Tensors | None = None) -> None:
        import tensorrt as trt

        super().__init__(path, setup)
        self._stream = torch.cuda.Stream(setup.device)  # the default one would synchronise
        with torch.cuda.device(setup.device):
            self._plan = path if example is None else self._built(example)
            with self.memory.counting():
                self._runtime = trt.Runtime(_logger())
                self._engine = self._runtime.deserialize_cuda_engine(self._plan.read_bytes())
                if self._engine is None:
                    raise HotlapError(f"{self._plan.name} was built for another GPU or TensorRT")
                self._context = _Context(self._engine)
        # A context keeps one call's shapes and addresses, and a server may call from many threads.
        self._in_use = threading.Lock()
        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._dtypes = {name: _dtype(engine, name) for name in names}
        ranges = (engine.get_tensor_profile_shape(name, 0) for name in self._inputs)
        self._ranges = [(list(smallest), list(largest)) for smallest, _, largest in ranges]
        self.shapes = [
            [None if size < 0 else size for size in engine.get_tensor_shape(name)]
            for name in self._inputs
        ]

    def accepts(self, tensors: Tensors) -> bool:
        return super().accepts(tensors) and all(
            least <= size <= most
            for tensor, limits in zip(tensors, self._ranges, strict=True)
            for size, least, most in zip(tensor.shape, *limits, strict=True)
        )

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        with self._in_use:
            return self._execute(self._context, tensors)

    def described(self) -> str:
        import tensorrt as trt

        precision = self.setup.settings.get("amp", "tf32" if self.setup.tf32 else "fp32")
        return f"TensorRT {trt.__version__}, {precision}"

    def kernels(self, tensors: Tensors, runs: int) -> list[Kernel]:
        import tensorrt as trt

        seconds: defaultdict[str, float] = defaultdict(float)

        class Profiler(trt.IProfiler):
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                seconds[layer_name] += ms / 1000 / runs

        with torch.cuda.device(self.setup.device):  # its own, as a profiler slows every later call
            context, profiler = _Context(self._engine), Profiler()
        self._execute(context, tensors)
        context.inner.profiler = profiler
        for _ in range(runs):
            self._execute(context, tensors)
        self._stream.synchronize()
        inspector = self._engine.create_engine_inspector()
        layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
        return [_kernel(layer, seconds[layer["Name"]]) for layer in layers["Layers"]]

    def save(self, path: Path) -> list[Path]:
        path.write_bytes(self._plan.read_bytes())
        return []

    def _execute(self, prepared: "_Context", tensors: Tensors) -> list[torch.Tensor]:
        device, context, held = self.setup.device, prepared.inner, []
        for name, tensor in zip(self._inputs, tensors, strict=True):
            dense = tensor.detach().to(device, self._dtypes[name]).contiguous()
            held.append(dense.clone() if dense.data_ptr() % _ALIGNMENT else dense)
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise WrongCall(f"the engine was built for shapes within {self._ranges}")
            context.set_tensor_address(name, held[-1].data_ptr())
        outputs = []
        for name in self._outputs:
            shape = tuple(context.get_tensor_shape(name))
            if any(size < 0 for size in shape):
                raise HotlapError(f"the size of the output {name} depends on the inputs' values")
            outputs.append(torch.empty(shape, dtype=self._dtypes[name], device=device))
            context.set_tensor_address(name, outputs[-1].data_ptr())
        scratch = torch.empty(prepared.scratch_bytes(tensors), dtype=torch.uint8, device=device)
        context.set_device_memory(scratch.data_ptr(), len(scratch))
        # Waiting both ways also keeps the allocator from reusing these tensors too early.
        ours = torch.cuda.current_stream(device)
        self._stream.wait_stream(ours)
        with torch.cuda.device(device):
            if not context.execute_async_v3(self._stream.cuda_stream):
                raise HotlapError("TensorRT could not run the engine")
        ours.wait_stream(self._stream)
        return outputs

    def _built(self, example: Tensors) -> Path:
        """The engine's file, beside the ONNX file, so that other processes needn't build it."""
        import tensorrt as trt

        shapes = [tensor.shape for tensor in example]
        key = shelf.digest([self.setup.tf32, shapes, self.setup.shapes_seen])
        plan = self.path.with_name(f"{key}.engine")
        if plan.exists():
            return plan
        builder = trt.Builder(_logger())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, _logger())
        if not parser.parse_from_file(str(self.path)):
            errors = (parser.get_error(index).desc() for index in range(parser.num_errors))
            raise HotlapError(f"TensorRT can't read the model: {'; '.join(errors)}")
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if not self.setup.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        # Without it, an engine may ask for the scratch memory of its largest batch at every size.
        if hasattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10"):
            config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
        for index, tensor in enumerate(example):
            given = network.get_input(index)
            seen = [list(tensor.shape), *(list(shapes[index]) for shapes in self.setup.shapes_seen)]
            profile.set_shape(given.name, *shape_range(list(given.shape), seen))
        config.add_optimization_profile(profile)
        built = builder.build_serialized_network(network, config)
        if built is None:
            raise HotlapError("TensorRT could not build an engine for this model")
        with replacing(plan) as partial:
            partial.write_bytes(memoryview(built))
        return plan


class _Context:
    """An execution context that reserves no scratch memory: each call borrows PyTorch's."""

    def __init__(self, engine: Any) -> None:
        import tensorrt as trt

        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.inner = engine.create_execution_context(strategy)
        if self.inner is None:
            raise HotlapError("TensorRT could not start the engine: the GPU may be out of memory")
        self._most_bytes = self._bytes = int(engine.device_memory_size_v2)
        self._shapes: list[torch.Size] | None = None

    def scratch_bytes(self, tensors: Tensors) -> int:
        """To be asked once the context has the shapes of these inputs."""
        shapes = [tensor.shape for tensor in tensors]
        if shapes != self._shapes:
            # It answers 0 where it can't tell.
            self._bytes = self.inner.update_device_memory_size_for_shapes() or self._most_bytes
            self._shapes = shapes
        return self._bytes


def shape_range(
    declared: list[int], seen: list[list[int]]
) -> tuple[list[int], list[int], list[int]]:
    """The smallest, usual and largest shape of an input whose open sizes are declared as -1.

    Only the batch gets room beyond what was seen: a model may not work at other sizes.
    """
    smallest, largest = ([pick(sizes) for sizes in zip(*seen, strict=True)] for pick in (min, max))
    if declared[:1] == [-1]:
        smallest[0], largest[0] = 1, max(_ROOM, 2 * largest[0])
    for dim, size in enumerate(declared):
        if size >= 0:
            smallest[dim] = largest[dim] = size
    return smallest, seen[0], largest


@cache
def _logger() -> Any:
    """TensorRT keeps using the first one that it gets, so that must outlive every session."""
    import tensorrt as trt

    return trt.Logger(trt.Logger.ERROR)


def _dtype(engine: Any, name: str) -> torch.dtype:
    kind = engine.get_tensor_dtype(name).name
    if kind not in _DTYPES:
        raise HotlapError(f"the engine's tensor {name} is {kind}, which hotlap can't pass")
    return _DTYPES[kind]


def _kernel(layer: dict[str, Any], seconds: float) -> Kernel:
    type_ = layer.get("LayerType", "")
    sources = re.findall(r"[\w./]+", f"{layer['Name']} {layer.get('Metadata', '')}")
    is_integer = "int8" in json.dumps(layer.get("Inputs", [])).lower()
    return Kernel(layer["Name"], type_, sources, seconds, bool(_PRODUCT.search(type_)), is_integer)
