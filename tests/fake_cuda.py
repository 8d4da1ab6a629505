"""Stand-ins for a CUDA GPU and its engines. The real ONNX Runtime computes, on the CPU."""

import enum
import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import torch

from hotlap.machine import devices

CUDA = torch.device("cuda")
MIB = 2**20
CpuSession = onnxruntime.InferenceSession
# TensorRT's names, with ONNX's numbers.
DataType = enum.Enum("DataType", {"FLOAT": 1, "INT64": 7, "BOOL": 9, "HALF": 10, "BF16": 16})


def install_gpu(monkeypatch):
    """Tensors that are sent to it stay on the CPU. Returns its memory, which tests may change."""
    gpu = SimpleNamespace(free=8000 * MIB, reserved=0, tensors=0)

    def on_the_cpu(function):
        def moved(value):
            return "cpu" if isinstance(value, torch.device) else value

        return lambda *args, **kwargs: function(
            *map(moved, args), **{name: moved(value) for name, value in kwargs.items()}
        )

    monkeypatch.setattr(torch.Tensor, "to", on_the_cpu(torch.Tensor.to))
    monkeypatch.setattr(torch, "empty", on_the_cpu(torch.empty))
    stream = SimpleNamespace(cuda_stream=1, wait_stream=lambda _: None, synchronize=lambda: None)
    answers = {
        "mem_get_info": lambda _: (gpu.free, 8000 * MIB),
        "memory_reserved": lambda _: gpu.reserved,
        "memory_allocated": lambda _: gpu.tensors,
        "max_memory_allocated": lambda _: gpu.tensors,
        "memory_snapshot": list,
        "current_device": lambda: 0,
        "get_device_capability": lambda _: (9, 0),
        "device": nullcontext,
        "Stream": lambda _: stream,
        "current_stream": lambda _: stream,
        "synchronize": lambda: None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(devices, "synchronize", lambda _: None)
    monkeypatch.setattr(devices, "device_counts", lambda: {"cpu": 1, "cuda": 1})
    return gpu


def install_onnx_runtime(monkeypatch, gpu):
    """Weights take 100 MiB, and the arena 10 MiB in a session's first run and in its second.

    Returns the options of each CUDA session that is opened.
    """
    opened, provider = [], "CUDAExecutionProvider"

    class Binding(onnxruntime.IOBinding):
        def bind_input(self, name, _, *rest):
            super().bind_input(name, "cpu", *rest)

        def bind_output(self, name, *_):
            super().bind_output(name, "cpu")

    class Session(CpuSession):
        def __init__(self, path, options, providers):
            super().__init__(path, options, ["CPUExecutionProvider"])
            ((self.provider, given),) = providers
            self.given, self.runs = {"use_tf32": "1"} | {k: str(v) for k, v in given.items()}, 0
            if self.provider == provider:
                opened.append(self.given)
                gpu.free -= 100 * MIB

        def get_providers(self):
            return [self.provider]

        def get_provider_options(self):
            return {self.provider: self.given}

        def io_binding(self):
            return Binding(self)

        def run_with_iobinding(self, binding):
            self.runs += 1
            gpu.free -= 10 * MIB * (self.runs <= 2)
            super().run_with_iobinding(binding)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider])
    return opened


def install_tensorrt(monkeypatch, gpu):
    """For graphs with one input and one output, of which only the batch size is open.

    A plan is the ONNX file. Weights take 100 MiB, and scratch memory is 1 MiB a sample.
    """
    state = SimpleNamespace(scratch=[], before_running=lambda: None, cleared=[])

    class Context:
        def __init__(self, engine, strategy):
            self.engine, self.addresses, self.profiler = engine, {}, None
            self.scratch = 0 if strategy == "USER_MANAGED" else engine.device_memory_size_v2
            gpu.free -= self.scratch

        def set_input_shape(self, _, shape):
            self.batch = shape[0]
            return self.batch <= 256

        def get_tensor_shape(self, name):
            return [self.batch, *self.engine.get_tensor_shape(name)[1:]]

        def set_tensor_address(self, name, address):
            self.addresses[name] = address

        def update_device_memory_size_for_shapes(self):
            return (self.batch if self.engine.resizes else 256) * MIB

        def set_device_memory(self, _, size):
            self.scratch = size

        def execute_v2(self, addresses):
            self.addresses = dict(zip(self.engine.ends, addresses, strict=True))
            return self.execute_async_v3(0)

        def execute_async_v3(self, _):
            state.before_running()
            state.scratch.append(self.scratch)
            binding = self.engine.session.io_binding()
            binds = (binding.bind_input, binding.bind_output)
            for bind, (name, end) in zip(binds, self.engine.ends.items(), strict=True):
                shape = self.get_tensor_shape(name)
                bind(name, "cpu", 0, end.elem_type, shape, self.addresses[name])
            self.engine.session.run_with_iobinding(binding)
            if self.profiler:
                self.profiler.report_layer_time("all", 1.0)
            return self.scratch >= self.batch * MIB

    class Engine:
        num_io_tensors, device_memory_size_v2 = 2, 256 * MIB

        def __init__(self, plan):
            self.resizes, graph = plan[0], onnx.load_from_string(plan[1:]).graph
            self.session = CpuSession(plan[1:], providers=["CPUExecutionProvider"])
            self.ends = {end.name: end.type.tensor_type for end in (*graph.input, *graph.output)}
            gpu.free -= 100 * MIB

        def get_tensor_name(self, index):
            return list(self.ends)[index]

        def get_tensor_mode(self, name):
            return list(self.ends).index(name)

        def get_tensor_dtype(self, name):
            return DataType(self.ends[name].elem_type)

        def get_tensor_shape(self, name):
            return [size.dim_value or -1 for size in self.ends[name].shape.dim]

        def get_tensor_profile_shape(self, name, _):
            return [[batch, *self.get_tensor_shape(name)[1:]] for batch in (1, 2, 256)]

        def create_execution_context(self, strategy="STATIC"):
            return Context(self, strategy)

        def create_engine_inspector(self):
            layers = '{"Layers": [{"Name": "all"}]}'
            return SimpleNamespace(get_engine_information=lambda _: layers)

    class Builder:
        """It is its own network, parser, configuration and profile."""

        def __init__(self, _):
            self.resizes, self.clear_flag = False, state.cleared.append

        def create_network(self, *_):
            return self

        create_builder_config = create_optimization_profile = create_network
        set_shape = add_optimization_profile = create_network

        def parse_from_file(self, path):
            self.model = Path(path).read_bytes()
            return True

        def get_input(self, index):
            given = onnx.load_from_string(self.model).graph.input[index]
            shape = [size.dim_value or -1 for size in given.type.tensor_type.shape.dim]
            return SimpleNamespace(name=given.name, shape=shape)

        def set_preview_feature(self, feature, on):
            self.resizes = on and feature == "resize"

        def build_serialized_network(self, *_):
            return bytes([self.resizes]) + self.model

    module = SimpleNamespace(
        __spec__=ModuleSpec("tensorrt", None),
        __version__="11.0",
        Logger=type("Logger", (), {"ERROR": 1, "__init__": lambda *_: None}),
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=Engine),
        Builder=Builder,
        OnnxParser=lambda network, _: network,
        IProfiler=object,
        TensorIOMode=SimpleNamespace(INPUT=0),
        BuilderFlag=SimpleNamespace(TF32="TF32"),
        PreviewFeature=SimpleNamespace(RUNTIME_ACTIVATION_RESIZE_10_10="resize"),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED="USER_MANAGED"),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=1),
        ProfilingVerbosity=SimpleNamespace(DETAILED=2),
        LayerInformationFormat=SimpleNamespace(JSON=1),
    )
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    return state
