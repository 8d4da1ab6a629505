"""The engines, int8 and quantization-aware training."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hotlap
from hotlap import Workload
from hotlap.engines import half_precision
from hotlap.engines.int8 import Quantizer, Scheme
from hotlap.engines.onnx_runtime import OnnxRuntime
from hotlap.engines.openvino_runtime import OpenVino
from hotlap.engines.session import Setup
from hotlap.engines.signature import WrongCall
from hotlap.engines.tensorrt_runtime import shape_range


def applied(recipe, model, data, **parts):
    """The settings after one step, and that step's relative error."""
    batch = next(iter(data))
    expected = model.eval()(batch[0]).detach()
    fast = hotlap.apply(recipe, Workload(model, data, **parts), mode="infer")
    error = float((fast.step(batch) - expected).norm() / expected.norm())
    return fast._runner.settings, error


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_an_engines_nodes_are_mapped_back_to_layers(engine):
    settings, error = applied(f"engine={engine}", tiny.convnet(), tiny.batches(tiny.images()))
    assert error < 1e-5
    convolutions = [node for node in settings.backend.nodes(2) if "Conv" in node.type]
    assert [node.layers[:2] for node in convolutions] == [["0", "1"], ["4"]]


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_static_int8_runs_integer_kernels(engine):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten())
    settings, error = applied(f"engine={engine},int8=static", model, tiny.batches(tiny.images(96)))
    assert 1e-4 < error < 0.05
    assert settings.read_back()["int8"].startswith("2 of 2 kernels are integer")
    assert settings.backend.footprint().file_bytes < sum(2 * p.numel() for p in model.parameters())


def test_openvino_does_not_broadcast_one_sample_into_a_file_of_fixed_size():
    text = """<ir_version: 9, opset_import: ["" : 18]>
    negated (float[4, 3] x) => (float[4, 3] y) { y = Neg(x) }"""
    onnx.save(onnx.parser.parse_model(text), "fixed.onnx")
    session, batch = OpenVino(Path("fixed.onnx"), Setup(torch.device("cpu"))), torch.randn(4, 3)
    for _ in range(2):
        assert torch.equal(session(batch)[0], -batch)
        with pytest.raises(WrongCall, match="exported for shapes"):
            session(batch[:1])


def test_a_call_that_does_not_fit_is_explained_in_plain_words():
    text = """<ir_version: 9, opset_import: ["" : 18]>
    negated (float[s95, 3] x) => (float[s95, 3] y) { y = Neg(x) }"""
    onnx.save(onnx.parser.parse_model(text), "open.onnx")
    session = OnnxRuntime(Path("open.onnx"), Setup(torch.device("cpu")))
    with pytest.raises(WrongCall, match=r"shapes \[any, 3\], not \[2, 4\]"):
        session(torch.randn(2, 4))
    with pytest.raises(WrongCall, match="float32 inputs, not float64"):
        session(torch.randn(2, 3).double())


class Fragile(nn.Module):
    """One layer ignores an input that is huge, and that leaves int8 no levels for the others."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(8, 8) for _ in range(3))
        self.fragile = nn.Linear(9, 8)
        self.fragile.weight.data[:, 8] = 0

    def forward(self, x):
        x = self.second(self.first(x).tanh()).tanh()
        return self.last(self.fragile(torch.cat([x, 1e4 * x[:, :1]], 1)).tanh())


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_sensitive_layer_is_found_and_left_in_float(kind):
    settings, error = applied(f"int8={kind}", Fragile(), tiny.batches(tiny.vectors(256), 32))
    assert settings.read_back()["int8"].endswith("left in float: fragile")
    assert settings.backend.footprint().integer_kernels == 3
    assert error < 0.05


def test_int8_is_judged_on_held_out_data_and_rejected_where_it_saturates():
    """Calibration sees small inputs only, and the held-out ones are all beyond their range."""
    inputs = 20 + torch.randn(200, 8)
    held_out = TensorDataset(inputs, inputs[:, :3].argmax(1))
    workload = Workload(tiny.trained_mlp(), tiny.vectors(512), val_data=held_out)
    variants = ["int8=static", "int8=dynamic,engine=tensorrt", "int8=static,engine=torch"]
    result = tiny.compare(workload, variants, mode="infer")
    saturated, *others = result.variants
    assert (result.baseline.metric, saturated.verdict) == (1, "rejected")
    assert saturated.metric < 0.5
    assert [row.verdict for row in others] == ["unavailable"] * 2


def test_another_activation_is_labelled_scored_and_has_its_own_export():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), tiny.trained_mlp())
    model[0].weight.data = -torch.eye(8)
    inputs = 3 + torch.rand(200, 8)  # ReLU makes them all 0; SiLU keeps their order
    held_out = TensorDataset(inputs, inputs[:, :3].argmax(1))
    variants = ["engine=onnxruntime", "engine=onnxruntime,activation=silu"]
    workload = Workload(model, tiny.vectors(), val_data=held_out)
    same, swapped = tiny.compare(workload, variants, mode="infer").variants
    assert (swapped.risk, swapped.metric) == ("model-changing", 1)
    assert same.metric < 0.5


def test_with_epochs_each_activation_is_trained_and_its_inference_timed():
    workload = Workload(tiny.mlp(), tiny.vectors(128), val_data=tiny.vectors())
    result = tiny.compare(workload, "activation=gelu", mode="infer", epochs=1)
    for row in (result.baseline, *result.variants):
        assert [each.batch_size for each in row.inference] == [1, 64]
        assert row.trained.score.samples == 64
    assert "Batch 64" in str(result)


def test_the_graphs_for_tensorrt_are_right_in_onnx_runtime(tmp_path):
    model, inputs = tiny.convnet().eval(), torch.randn(16, 3, 8, 8)
    source, symmetric = tmp_path / "model.onnx", tmp_path / "symmetric.onnx"
    torch.onnx.export(model, (inputs,), source, external_data=False)
    Quantizer(source, [[inputs]], tmp_path).write(Scheme(symmetric=True), symmetric)
    half = half_precision.converted(source)
    for path in (half, symmetric):
        onnx.checker.check_model(path, full_check=True)
        outputs = tiny.in_onnx_runtime(path, inputs)
        np.testing.assert_allclose(outputs, model(inputs).detach(), atol=0.02)

    weights = onnx.load(half).graph.initializer
    assert {w.data_type for w in weights if len(w.dims) == 4} == {onnx.TensorProto.FLOAT16}
    graph = onnx.load(symmetric).graph
    values = {w.name: onnx.numpy_helper.to_array(w) for w in graph.initializer}
    zero_points = [values[node.input[2]] for node in graph.node if "uantize" in node.op_type]
    assert len(zero_points) == 9  # for each layer, Q and DQ of its input and DQ of its weight
    assert all(point.dtype == np.int8 and not point.any() for point in zero_points)
    assert shape_range([-1, -1], [[200, 9], [8, 5]]) == ([1, 5], [200, 9], [400, 9])


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs TensorRT")
@pytest.mark.parametrize("more", ["", ",amp=fp16", ",int8=static"])
def test_tensorrt_matches_eager_and_its_saved_engine_loads(more):
    model, recipe = tiny.convnet().cuda().eval(), f"engine=tensorrt{more}"
    workload, inputs = Workload(model, tiny.images(96)), torch.randn(5, 3, 8, 8).cuda()
    hotlap.export(workload, recipe=recipe, out="run", progress=False)
    torch.testing.assert_close(hotlap.load("run")(inputs), model(inputs), atol=0.03, rtol=0)
    result = hotlap.profile(workload, mode="infer", recipe=recipe, steps=3, progress=False)
    assert any("0" in node["layers"] for node in result.to_dict()["nodes"])


def brightest_channel(samples):
    labels = torch.randint(3, (samples,))
    images = torch.randn(samples, 3, 8, 8) + 0.2 * nn.functional.one_hot(labels, 3)[..., None, None]
    return TensorDataset(images, labels)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_qat_reports_what_its_three_files_give_and_resumes(device):
    model, held_out = tiny.convnet().to(device), brightest_channel(300)
    workload = Workload(model, DataLoader(brightest_channel(512), 16), val_data=held_out)
    workload.optimizer = lambda parameters: torch.optim.Adam(parameters, 0.01)
    hotlap.train(workload, epochs=2, progress=False)
    before = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    first = hotlap.train(workload, qat=True, out="run", progress=False).to_dict()
    result = hotlap.train(workload, epochs=2, resume="run", progress=False).to_dict()

    assert result["models"][:2] == first["models"][:2]
    assert [row["name"] for row in result["models"]] == ["float", "post-training int8", "QAT int8"]
    assert [row["footprint"]["integer_kernels"] for row in result["models"]] == [0, 3, 3]
    images, labels = held_out.tensors
    for row in result["models"]:
        guesses = tiny.in_onnx_runtime(Path("run", row["artifact"]["file"]), images).argmax(1)
        assert row["score"]["value"] == pytest.approx((guesses == labels.numpy()).mean())
        assert row["score"]["value"] > 0.6
    # The rounding that it trained with is the rounding of the file.
    assert result["metric"] == pytest.approx(result["models"][2]["score"]["value"], abs=0.03)
    assert hotlap.load("run")(images).numpy() == pytest.approx(
        tiny.in_onnx_runtime("run/model.onnx", images)
    )
    after = load_file("run/model.safetensors")
    assert after.keys() == before.keys()
    assert not torch.equal(after["0.weight"], before["0.weight"])
    assert torch.equal(after["1.running_mean"], before["1.running_mean"])
    assert "forward" not in vars(model[0])
