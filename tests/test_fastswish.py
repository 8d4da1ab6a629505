import copy
import io
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import hotlap
from hotlap.nn import FastSwish, building, cpu, fastswish, kernels

FORMS = ["fused", "custom", "autograd"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EDGES = [0.0, -0.0, 3.0, -3.0, 1e-7, -300.0, 300.0, -6e4, 6e4, np.inf, -np.inf, np.nan]
LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "permuted": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "expanded": lambda t: t[:1].expand_as(t),
    "contiguous": lambda t: t,
}


def reference(x):
    """The value and the slope, from the definition in float64."""
    v = x.detach().cpu().double().numpy()
    ranges = [v > 3, v < -3]
    with np.errstate(all="ignore"):
        value = np.select(ranges, [v, -1 / v**2], v * (13 * v + 42) / 81)
        slope = np.select(ranges, [1, 2 / v**3], (26 * v + 42) / 81)
    return torch.from_numpy(value), torch.from_numpy(slope)


def assert_close(found, expected):
    info = torch.finfo(found.dtype)
    rtol = info.eps * (1 if info.bits == 16 else 8)
    atol = {16: 1e-6, 32: 1e-6, 64: 1e-14}[info.bits]
    torch.testing.assert_close(found.cpu().double(), expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_right(function, x, upstream=None):
    x = x.detach().requires_grad_()
    upstream = torch.randn_like(x) if upstream is None else upstream
    value, slope = reference(x)
    y = function(x)
    assert y.dtype == x.dtype
    assert_close(y, value)
    assert_close(torch.autograd.grad(y, x, upstream)[0], slope * upstream.cpu().double())


def samples(count=1500, dtype=torch.float32, device="cpu", edges=EDGES):
    return torch.cat([torch.tensor(edges), 4 * torch.randn(count)]).to(device, dtype)


def saved_by(function, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(x)
    return [tensor.data_ptr() for tensor in saved]


def operators(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return {event.name for event in profile.function_events}


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "_launchers", {})
    monkeypatch.setattr(cpu, "_library", cpu.cache(cpu._library.__wrapped__))
    return tmp_path / "cache"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_match_the_definition(form, dtype, device):
    # Autograd's own backward doesn't carry a NaN input through clamp.
    x = samples(dtype=dtype, device=device, edges=EDGES[:-1] if form == "autograd" else EDGES)
    assert_right(FastSwish(form=form), x)
    assert_right(lambda x: fastswish(x.clone(), True, form), x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_default_runs_a_kernel_and_saves_only_its_input(dtype, device):
    x = samples(dtype=dtype, device=device).requires_grad_()
    assert saved_by(fastswish, x) == [x.data_ptr()]
    assert "aten::where" not in operators(lambda: fastswish(x).sum().backward())
    assert "aten::where" in operators(lambda: fastswish(x, form="custom"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_input_and_gradient(layout, device):
    x = layout(4 * torch.randn(2, 3, 4, 5, device=device))
    for other in LAYOUTS.values():
        assert_right(fastswish, x, other(torch.randn(x.shape, device=device)))
    assert fastswish(x).stride() == nn.functional.hardswish(x).stride()


def test_empty_scalar_and_meta_tensors():
    assert_right(fastswish, torch.empty(0, 3))
    assert_right(fastswish, torch.tensor(-5.0))
    assert fastswish(torch.empty(2, 3, device="meta")).shape == (2, 3)


def test_bad_arguments():
    with pytest.raises(TypeError, match="floating-point"):
        fastswish(torch.arange(3))
    with pytest.raises(hotlap.BadInput, match="'fused'"):
        FastSwish(form="fuse")


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_share_the_elements_without_gap_or_overlap(threads):
    torch.set_num_threads(threads)
    x = samples(100_003)
    assert_right(fastswish, x)
    assert_close(fastswish(x.clone(), inplace=True), reference(x)[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_gradcheck(form, device):
    def in_place_on_views(x):
        x = x.clone()
        fastswish(x[:4], True, form)
        fastswish(x[5::2], True, form)
        return x

    x = torch.linspace(-6.1, 6, 12, dtype=torch.float64, device=device, requires_grad=True)
    for function in (FastSwish(form=form), in_place_on_views):
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, x)


def test_autograd_notices_an_overwritten_tensor():
    y = torch.randn(4, requires_grad=True).exp()
    fastswish(y.detach(), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_function_transforms_and_operator_tracing():
    x = samples(edges=EDGES[:-1])
    assert_close(torch.vmap(torch.func.grad(fastswish))(x), reference(x)[1])
    assert_close(make_fx(lambda x: fastswish(x))(torch.zeros_like(x))(x), reference(x)[0])
    assert_right(torch.fx.symbolic_trace(FastSwish()), x)


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph_of_standard_operators(device):
    x = samples(device=device, edges=EDGES[:-1]).requires_grad_()
    # Inductor is slow to start on a CPU. This backend has its partitioner, which saves tensors.
    backend = "inductor" if device == "cuda" else "aot_eager_decomp_partition"
    compiled = torch.compile(FastSwish(), fullgraph=True, backend=backend)
    assert_right(compiled, x)
    assert saved_by(compiled, x) == [x.data_ptr()]


@pytest.mark.parametrize("form", FORMS)
def test_torchscript_files_hold_no_python(form):
    x, module = samples(edges=EDGES[:-1]), copy.deepcopy(FastSwish(form=form))
    for converted in (torch.jit.script(module), torch.jit.trace(module, torch.zeros(2))):
        file = io.BytesIO()
        torch.jit.save(converted, file)  # refuses a call into Python
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        assert set(re.findall(r"(\w+)::", str(loaded.inlined_graph))) == {"aten", "prim"}
        assert_right(loaded, x)


def test_exports_to_standard_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    x = samples(edges=EDGES[:-1])
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(FastSwish().eval(), (torch.zeros(4),), dynamic_shapes=shapes)
    assert_right(program.module(), x)
    proto = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), reference(x)[0])


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_it_warns_and_still_saves_only_its_input(compiler, unbuilt, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    x = samples().requires_grad_()
    with pytest.warns(RuntimeWarning, match=compiler):
        assert_right(fastswish, x)
    assert saved_by(fastswish, x) == [x.data_ptr()]


def test_a_cache_that_cannot_be_written(unbuilt):
    unbuilt.write_text("a file where the folder should be")
    assert kernels.has_kernel(torch.device("cpu"))
    assert_right(fastswish, samples())


def test_the_cache_is_reused_unless_damaged_or_for_another_cpu(unbuilt, monkeypatch):
    building.load_library()
    monkeypatch.setenv("CC", "false")
    building.load_library()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="false failed"):
        patch.setitem(building._INSTRUCTIONS, torch.backends.cpu.get_cpu_capability(), ("-mother",))
        building.load_library()
    (cached,) = (unbuilt / "hotlap/kernels").iterdir()
    content = cached.read_bytes()
    cached.unlink()
    cached.write_bytes(content[:5000])
    with pytest.raises(OSError, match="false failed"):
        building.load_library()


def test_forked_workers_can_all_build_at_once(unbuilt):
    def collate(rows):
        return fastswish(rows[0]), kernels.has_kernel(torch.device("cpu"))

    rows = [samples(50_000), samples(50_000)]
    loader = torch.utils.data.DataLoader(rows, num_workers=2, collate_fn=collate)
    for row, (found, used_kernel) in zip(rows, loader, strict=True):
        assert used_kernel
        assert_close(found, reference(row)[0])
    assert {path.suffix for path in (unbuilt / "hotlap/kernels").iterdir()} == {".so"}


def test_importing_hotlap_does_not_import_torch():
    code = "import sys, hotlap; assert 'nn' in dir(hotlap) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert hotlap.__getattr__("nn").FastSwish is FastSwish


# The interpreter truncates to bfloat16 where a GPU rounds, so that type is left to the GPU tests.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_triton_kernels_in_the_interpreter(dtype, monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from hotlap.nn import cuda

    for name in ("forward_kernel", "backward_kernel"):
        monkeypatch.setattr(cuda, name, interpreter.InterpretedFunction(getattr(cuda, name).fn))
    monkeypatch.setattr(kernels, "_launchers", {(torch.device("cpu"), dtype): cuda.launch})
    assert_right(fastswish, samples(dtype=dtype))


@pytest.mark.parametrize("dtype", ["fp32", "fp64", "bf16", "fp16"])
def test_triton_kernels_compile_for_sm_90(dtype, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from hotlap.nn import cuda

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel in (cuda.forward_kernel, cuda.backward_kernel):
        types = dict.fromkeys(kernel.arg_names, f"*{dtype}") | {
            "count": "i32",
            "block": "constexpr",
        }
        source = triton.compiler.ASTSource(kernel, types, {"block": cuda.BLOCK})
        assert (
            ".target sm_90" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
        )


@pytest.mark.gpu
def test_more_elements_than_int32_can_count():
    x = torch.full((2**31 + 5,), -4.0, dtype=torch.float16, device="cuda")
    assert [end.item() for end in fastswish(x, inplace=True).aminmax()] == [-1 / 16] * 2


@pytest.mark.gpu
def test_inside_a_cuda_graph():
    x = torch.zeros(1512, device="cuda")
    fastswish(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fastswish(x)
    x.copy_(samples())
    graph.replay()
    assert_close(y, reference(x)[0])
