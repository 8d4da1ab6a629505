"""ONNX Runtime on CUDA and TensorRT, against the stand-ins of `fake_cuda`."""

import ctypes
import gc
import importlib.metadata
import importlib.util
import statistics
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fake_cuda
import msgspec
import onnx
import onnxruntime
import pytest
import tiny
import torch
from fake_cuda import CUDA, MIB
from onnx import TensorProto, helper
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.engines import half_precision, shelf
from hotlap.engines.onnx_layers import Layers
from hotlap.engines.onnx_runtime import OnnxRuntime
from hotlap.engines.session import Setup
from hotlap.engines.tensorrt_runtime import TensorRt
from hotlap.errors import HotlapError
from hotlap.knobs import registry
from hotlap.knobs.execution.engine import Engine
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.machine.environment import describe_environment
from hotlap.report.models import node_sections
from hotlap.runners.artifact import model_calls, save_artifact
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner

CPU = torch.device("cpu")
ON_CUDA = Situation(mode="infer", device="cuda")
ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int64: TensorProto.INT64,
    torch.bool: TensorProto.BOOL,
}
TYPE_PAIRS = [
    (torch.int64, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.bool, torch.bool),
]


@pytest.fixture
def gpu(monkeypatch):
    gc.collect()  # the sessions of earlier tests
    return fake_cuda.install_gpu(monkeypatch)


@pytest.fixture
def opened(monkeypatch, gpu):
    return fake_cuda.install_onnx_runtime(monkeypatch, gpu)


@pytest.fixture
def tensorrt(monkeypatch, gpu):
    return fake_cuda.install_tensorrt(monkeypatch, gpu)


def casting(given=torch.float32, returned=torch.float32):
    """A file that returns its input, of three columns, negated and in another type."""
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Neg", ["wide"], ["negated"]),
        helper.make_node("Cast", ["negated"], ["y"], to=ONNX_TYPES[returned]),
    ]
    x, y = (
        helper.make_tensor_value_info(end, ONNX_TYPES[dtype], ["batch", 3])
        for end, dtype in (("x", given), ("y", returned))
    )
    graph, opsets = helper.make_graph(nodes, "casting", [x], [y]), [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "model.onnx")
    return Path("model.onnx")


def assert_casts(model, given, returned):
    x = torch.arange(12).reshape(3, 4).to(given).T
    torch.testing.assert_close(model(x), (-x.float()).to(returned), rtol=0, atol=0)


def plain_model(recipe):
    names = {"model": nn.Identity(), "loader": []}
    exec(plain_code(registry.resolve(recipe), ON_CUDA), names)
    return names["model"]


def pretend_installed(monkeypatch, package, version):
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version if name == package else real(name)
    )


@pytest.mark.parametrize(("more", "used"), [("", "0"), (",tf32=off", "0"), (",tf32=on", "1")])
def test_onnx_runtime_uses_tf32_only_if_the_recipe_does(more, used, request, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "native_precisions", lambda _: frozenset({"tf32"}))
    recipe = registry.resolve(f"engine=onnxruntime{more}")
    assert ("approximate" in registry.risks(recipe, {}, "infer")) == (used == "1")
    data = tiny.batches(tiny.vectors())
    runner = Runner(Workload(tiny.mlp(), data), recipe, "infer", tmp_path)
    calls = model_calls(runner, [next(iter(data))])
    artifact = save_artifact(runner, calls, tmp_path, lambda _: None)

    opened = request.getfixturevalue("opened")
    session = OnnxRuntime(Path(artifact.file), Setup(CUDA, None, registry.delegated(recipe)))
    loaded = Predictor(msgspec.structs.replace(artifact, device="cuda"), tmp_path)
    plain = plain_model(recipe)
    assert [options["use_tf32"] for options in opened] == [used] * 3
    assert session.described().endswith("TF32 on" if used == "1" else "TF32 off")
    x = torch.randn(5, 8)
    for output in (session(x)[0], loaded(x), plain(x)):
        torch.testing.assert_close(output, runner.model._call_impl(x))


@pytest.mark.parametrize("device", [CPU, CUDA])
@pytest.mark.parametrize(("given", "returned"), TYPE_PAIRS)
def test_onnx_runtime_takes_and_returns_each_type(given, returned, device, opened):
    settings = {"split": 2} if device == CPU else {}
    session = OnnxRuntime(casting(given, returned), Setup(device, None, settings))
    assert_casts(lambda x: session(x)[0], given, returned)
    assert session.kernels([torch.ones(2, 3, dtype=given)], 1)


def test_a_model_with_bf16_inputs_runs_in_onnx_runtime():
    model = nn.Sequential(tiny.Function(lambda _, x: x.float()), tiny.mlp()).eval()
    batch = torch.randn(4, 8).bfloat16(), torch.zeros(4, dtype=torch.long)
    expected = model(batch[0]).detach()
    fast = hotlap.apply("engine=onnxruntime", Workload(model, [batch]), mode="infer")
    torch.testing.assert_close(fast.step(batch), expected)


@pytest.mark.parametrize("device", [CPU, CUDA])
def test_the_report_says_where_node_times_are_launch_times(device, opened):
    path = casting()
    kernels = OnnxRuntime(path, Setup(device)).kernels([torch.ones(50_000, 3)], 2)
    terminal, _ = node_sections(list(map(Layers(path).row, kernels)))
    assert ("times to launch" in str(terminal)) == (device == CUDA)


def test_an_onnx_runtime_without_dlpack_is_refused_only_where_that_is_needed(opened, monkeypatch):
    assert OnnxRuntime.why_unavailable("cuda") is None
    monkeypatch.setattr(onnxruntime, "__version__", "1.25.1")
    assert "1.26 or newer" in OnnxRuntime.why_unavailable("cuda")
    assert OnnxRuntime.why_unavailable("cpu") is None
    OnnxRuntime(casting(), Setup(CPU))
    with pytest.raises(HotlapError, match=r"1\.26 or newer"):
        OnnxRuntime(casting(torch.bfloat16), Setup(CPU))


def test_no_extra_for_a_gpu_and_no_hint_installs_the_cpu_build(monkeypatch):
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    for extra in ("onnx-gpu", "tensorrt"):
        names = {each.split(">")[0] for each in project["project"]["optional-dependencies"][extra]}
        assert names - {"tensorrt"} == {"onnx", "onnxscript", "onnxruntime-gpu"}

    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    on_the_cpu = Situation(mode="infer")
    assert '".[onnx-gpu]"' in Engine.unavailable("onnxruntime", ON_CUDA)
    assert '".[openvino]"' in Engine.unavailable("openvino", on_the_cpu)
    pretend_installed(monkeypatch, "onnxruntime-gpu", "1.30.0")
    assert Engine.unavailable("openvino", on_the_cpu).endswith("pip install openvino")


def test_the_peak_counts_what_an_engine_holds_and_not_what_other_workers_do(gpu, opened):
    gpu.tensors, gpu.free = 5 * MIB, 3000 * MIB
    session = OnnxRuntime(casting(), Setup(CUDA))
    for _ in range(3):
        gpu.free -= 500 * MIB  # another worker's turn
        session(torch.ones(2, 3))
    assert devices.peak_memory(CUDA) == (5 + 100 + 20) * MIB
    with session.memory.counting():  # PyTorch's own allocator grows
        gpu.free, gpu.reserved = gpu.free - 64 * MIB, 64 * MIB
    with session.memory.counting():  # another program ends
        gpu.free += 1000 * MIB
    assert devices.peak_memory(CUDA) == 125 * MIB
    assert devices.peak_memory(torch.device("cuda:1")) == 5 * MIB
    del session
    assert devices.peak_memory(CUDA) == 5 * MIB


@pytest.mark.gpu
def test_the_peak_counts_a_raw_allocation_on_a_real_gpu():
    driver, size = ctypes.CDLL("libcuda.so.1"), 512 * MIB
    torch.ones(1, device=CUDA)  # which gives this thread a context

    def rise():
        devices.reset_peak_memory(CUDA)
        before, held = devices.peak_memory(CUDA), devices.ForeignMemory(CUDA)
        address = ctypes.c_uint64()
        with held.counting():
            assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
            torch.empty(size // 2, dtype=torch.uint8, device=CUDA)  # to be counted only once
        found = devices.peak_memory(CUDA) - before
        assert driver.cuMemFree_v2(address) == 0
        return found

    # Other tests allocate on the same GPU at the same time.
    assert statistics.median(rise() for _ in range(9)) == pytest.approx(1.5 * size, rel=0.05)


@pytest.mark.parametrize(("given", "returned"), TYPE_PAIRS)
def test_tensorrt_and_its_plain_lines_take_and_return_each_type(given, returned, tensorrt):
    session = TensorRt(casting(given, returned), Setup(CUDA), [torch.ones(2, 3, dtype=given)])
    assert_casts(lambda x: session(x)[0], given, returned)
    session.save(Path("model.engine"))
    plain = plain_model("engine=tensorrt")
    assert_casts(plain, given, returned)
    assert tensorrt.scratch == [4 * MIB] * 2
    with pytest.raises(ValueError, match="not built for"):
        plain(torch.ones(300, 3))


def test_tensorrt_takes_scratch_memory_for_the_batch_at_hand(gpu, tensorrt):
    x, free = torch.ones(2, 3), gpu.free
    session = TensorRt(casting(), Setup(CUDA), [x])
    for size in (2, 16, 2):
        session(torch.ones(size, 3))
    assert [kernel.seconds for kernel in session.kernels([x], 1)] == [0.001]
    assert tensorrt.scratch == [size * MIB for size in (2, 16, 2, 2, 2)]
    assert free - gpu.free == devices.peak_memory(CUDA) == 100 * MIB


def test_tensorrt_uses_tf32_only_if_the_recipe_does(tensorrt):
    path, example = casting(), [torch.ones(2, 3)]
    assert TensorRt(path, Setup(CUDA, None, {"tf32": "on"}), example).described().endswith("tf32")
    assert tensorrt.cleared == []
    assert TensorRt(path, Setup(CUDA), example).described().endswith("fp32")
    assert tensorrt.cleared == ["TF32"]


def test_threads_take_turns_in_a_tensorrt_engine(tensorrt):
    inputs = [torch.full((2, 3), value) for value in (1.0, 2.0)]
    session, both_inside = TensorRt(casting(), Setup(CUDA), inputs[:1]), threading.Barrier(2)

    def wait_for_the_other():
        with suppress(threading.BrokenBarrierError):
            both_inside.wait(timeout=0.5)

    tensorrt.before_running = wait_for_the_other
    with ThreadPoolExecutor(2) as pool:
        outputs = [output for (output,) in pool.map(session, inputs)]
    torch.testing.assert_close(outputs, [-x for x in inputs])


def test_a_new_tensorrt_is_recorded_and_reuses_no_cached_file(monkeypatch):
    made = []

    def make(folder):
        made.append((folder / "file").touch())

    for number, version in enumerate(["10.9", "10.9", "11.0"]):
        pretend_installed(monkeypatch, "tensorrt-cu12", version)
        shelf.provide(Path(str(number)), lambda: str(Path.cwd()), make)
    assert len(made) == 2
    assert describe_environment(CPU).packages["tensorrt-cu12"] == "11.0"


NORMS = {
    "module": nn.RMSNorm(8, eps=1e-6),
    "power": tiny.Function(lambda _, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "product": tiny.Function(lambda _, x: x / ((x * x).sum(-1, keepdim=True) / 8 + 1e-6).sqrt()),
    "normalize": tiny.Function(lambda _, x: nn.functional.normalize(x, dim=-1)),
}


def in_half_precision(model, x):
    """The converted graph's output, with every tensor really rounded to its type."""
    from onnx.reference import ReferenceEvaluator

    # It needs a folder that the converter's package adds to sys.path, which each test restores.
    importlib.import_module("onnxruntime.quantization")
    torch.onnx.export(model.eval(), (x,), "model.onnx", input_names=["x"], external_data=False)
    half = onnx.load(half_precision.converted(Path("model.onnx")))
    onnx.checker.check_model(half, full_check=True)
    products = [node for node in half.graph.node if node.op_type in ("Gemm", "Conv")]
    types = {weight.name: weight.data_type for weight in half.graph.initializer}
    assert {types[node.input[1]] for node in products} == {TensorProto.FLOAT16}
    return torch.from_numpy(ReferenceEvaluator(half).run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize("norm", NORMS)
def test_in_fp16_a_norm_takes_inputs_whose_squares_overflow(norm):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), NORMS[norm], nn.Linear(8, 3))
    x = torch.randn(3, 8) * torch.tensor([[2000.0], [1.0], [0.0]])
    torch.testing.assert_close(in_half_precision(model, x), model(x), atol=0.01, rtol=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_in_fp16_upsampling_is_a_valid_graph(mode):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2, mode=mode))
    x = torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(in_half_precision(model, x), model(x), atol=0.01, rtol=0)
