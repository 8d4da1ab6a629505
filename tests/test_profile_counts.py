"""Parameters, FLOPs and bytes, against figures worked out by hand or published."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from tiny import Function
from torch import nn
from torch.nn import functional as F

import hotlap
from hotlap.profiling import counting
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.sites import find_sites
from hotlap.runners.runner import Runner
from hotlap.targets.weights import load_weights

MIB = 2**20


def count(model, batch, mode="train"):
    runner = Runner(hotlap.Workload(model, batch), {}, mode, Path())
    runner.ready_to_count()
    return counting.count_step(runner, find_sites(runner), CallTree(mode))


def flops(model, batch, mode="train"):
    by_slot = count(model, batch, mode).by_slot[:, counting.FLOPS]
    return by_slot[0::2].sum(), by_slot[1::2].sum()


def after_a_parameter(layer):
    """So that the layer's input needs a gradient."""
    return Function(
        lambda self, x: self.layer(x * self.scale), layer=layer, scale=nn.Parameter(torch.ones(()))
    )


def attention(self, x):
    return F.scaled_dot_product_attention(x, x + 1, x + 2)


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (
            after_a_parameter(nn.Conv2d(8, 8, 3, 1, 1, groups=8, bias=False)),
            (1, 8, 16, 16),
            (36_864, 73_728),
        ),
        (nn.Conv2d(3, 8, 3, padding=1, bias=False), (1, 3, 16, 16), (110_592, 110_592)),
        (nn.ConvTranspose2d(4, 6, 2, 2), (1, 4, 5, 5), (4_800, 4_800)),
        (after_a_parameter(Function(attention)), (2, 4, 32, 16), (524_288, 1_048_576)),
        (after_a_parameter(nn.LSTM(8, 16)), (6, 3, 8), (55_296, 110_592)),
    ],
    ids=["depthwise", "first convolution", "transposed", "attention", "lstm"],
)
def test_flops(model, shape, expected):
    assert flops(model, torch.randn(shape)) == expected
    assert flops(model, torch.randn(shape), "infer") == (expected[0], 0)


def test_flops_under_no_grad_and_inference_mode():
    def run(self, x):
        with torch.inference_mode(False), torch.no_grad():
            self.plain(x.clone())
        return self.inferring(x)

    model = Function(run, plain=nn.Linear(32, 16), inferring=nn.Linear(32, 16))
    layer = tiny.profile(model, torch.randn(4, 32), "infer")["layer"]
    assert (layer["plain"]["forward_flops"], layer["inferring"]["forward_flops"]) == (4096, 4096)


def test_heavy_operators_without_a_formula_are_listed():
    model = Function(lambda _, x: torch.fft.rfft(x).abs())
    assert count(model, torch.randn(4, 8), "infer").without_formula == ["aten::_fft_r2c"]


def test_a_layer_with_two_parents_and_tied_weights_count_once():
    shared, tied = nn.Linear(16, 16), nn.Linear(16, 16)
    tied.weight, tied.bias = shared.weight, shared.bias
    result = tiny.profile(
        nn.Sequential(nn.Sequential(shared), nn.Sequential(shared), tied), torch.randn(4, 16)
    )
    row = result["layer"]["0.0"]
    assert (row["parameters"], row["calls"], row["forward_flops"]) == (272, 2, 4096)
    assert result["layer"]["1"]["forward_flops"] == 2048
    assert (result["totals"]["parameters"], result["totals"]["forward_flops"]) == (272, 6144)
    assert result["memory"]["parameters"] == 272 * 4


def test_the_fused_transformer_path_stays_fused():
    model = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    result = tiny.profile(nn.Sequential(model), torch.randn(2, 10, 16), "infer")
    per_token = 4 * 16 * 16 + 2 * 16 * 32 + 2 * 10 * 16
    assert result["layer"]["0"]["forward_flops"] == 2 * 20 * per_token
    assert "aten::_transformer_encoder_layer_fwd" in [row["name"] for row in result["operators"]]
    assert result["layer"]["0.linear1"]["calls"] == 0


def with_blocks():
    compiled = torch.compile(
        nn.Sequential(nn.Linear(8, 8), Function(breaks_graph)), backend="eager"
    )
    model = nn.Sequential(
        torch.jit.script(nn.Sequential(nn.Linear(8, 8))), compiled, nn.Linear(8, 3)
    )
    return hotlap.Workload(model, torch.randn(4, 8))


def breaks_graph(_, x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


def test_scripted_and_compiled_children_are_labelled_blocks():
    result = hotlap.profile("test_profile_counts:with_blocks", steps=3, progress=False).to_dict()
    rows = [
        (r["path"], r["block"], r["forward_flops"])
        for r in result["layers"]
        if "(" not in r["path"]
    ]
    assert rows == [
        ("", None, 1216),
        ("0", "torchscript", 512),
        ("1", "compile", 512),
        ("2", None, 192),
    ]
    assert all(row["backward_seconds"] > 0 for row in result["layers"][:4])
    assert "graph-breaks" in [finding["code"] for finding in result["findings"]]


@pytest.mark.parametrize(
    ("recipe", "mode", "block"),
    [
        ("amp=bf16,channels_last=on,fused_optimizer=on,workers=1", "train", None),
        ("torchscript=trace", "train", "torchscript"),
        ("engine=onnxruntime", "infer", "engine"),
    ],
)
def test_under_a_recipe(recipe, mode, block):
    result = tiny.profile(tiny.convnet(), tiny.images(), mode, recipe=recipe)
    assert result["layer"][""]["block"] == block
    assert ("4" in result["layer"]) == (block is None)
    assert result["layer"][""]["forward_flops"] == 2 * 32 * (64 * 4 * 9 * (3 + 4) + 12)


@pytest.mark.parametrize(
    ("name", "parameters", "gmacs"),
    [
        ("resnet18", 11_689_512, 1.814),
        ("resnet50", 25_557_032, 4.089),
        ("convnext_tiny", 28_589_128, 4.456),
        ("mobilenet_v3_large", 5_483_032, 0.217),
        ("efficientnet_b0", 5_288_548, 0.386),
        ("vit_b_16", 86_567_656, 17.564),
    ],
)
def test_published_models(name, parameters, gmacs):
    from torchvision import models

    result = tiny.profile(models.get_model(name), torch.randn(1, 3, 224, 224), "infer", steps=1)
    assert result["totals"]["parameters"] == result["layer"][""]["parameters"] == parameters
    assert result["totals"]["forward_flops"] / 2e9 == pytest.approx(gmacs, rel=0.01)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    return hotlap.Workload(
        model, {"input_ids": torch.randint(50, (2, 10)), "labels": torch.arange(2)}
    )


def test_a_hugging_face_bert():
    pytest.importorskip("transformers")
    result = hotlap.profile("test_profile_counts:bert", steps=2, progress=False).to_dict()
    row = next(layer for layer in result["layers"] if layer["path"] == "bert.encoder.layer.1")
    assert row["forward_flops"] == 2 * 20 * (4 * 32 * 32 + 2 * 32 * 64 + 2 * 10 * 32)
    assert row["backward_flops"] == 2 * row["forward_flops"]
    assert row["backward_seconds"] > 0


def test_a_temporary_shows_in_the_peak():
    model = nn.Sequential(Function(lambda _, x: x + torch.ones(16 * MIB)[0]), tiny.mlp())
    result = tiny.profile(model, torch.randn(4, 8), "infer")
    assert 64 * MIB <= result["totals"]["peak_bytes"] < 65 * MIB
    assert result["memory"]["temporaries"] + result["memory"]["activations"] >= 64 * MIB
    levels = [size for _, size in result["memory"]["timeline"]]
    assert (max(levels), min(levels) >= 0) == (result["totals"]["peak_bytes"], True)


def test_the_peak_of_a_large_optimizer_is_split_by_kind():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    memory = tiny.profile(model, torch.randn(1, 512))["memory"]
    held = [memory[kind] / MIB for kind in ("parameters", "gradients", "optimizer_state")]
    assert held == pytest.approx([8, 8, 16], abs=0.01)
    assert memory["activations"] < 0.01 * MIB


def test_bytes_saved_for_backward_and_the_finding_about_them():
    model = nn.Sequential(nn.Linear(16, 1024), *(nn.Tanh() for _ in range(12)))
    result = tiny.profile(model, torch.randn(1024, 16))
    assert result["layer"]["0"]["saved_bytes"] == 1024 * 16 * 4
    assert result["layer"]["5"]["saved_bytes"] == 4 * MIB
    assert result["memory"]["activations"] == pytest.approx(48 * MIB, rel=0.1)
    assert "activation-memory" in result["finding"]


def test_the_chainer_model_gives_chainers_logits_and_calls(real_data):
    expected = np.load(real_data / "chainer-resnet20-expected.npz")
    weights = real_data / "chainer-resnet20.model"
    model = hotlap.load_workload("resnet20-plain", weights=weights, device="cpu").model.eval()
    images = torch.from_numpy(expected["images"])
    torch.testing.assert_close(
        model(images), torch.from_numpy(expected["logits"]), rtol=0, atol=1e-4
    )
    names = {
        "Conv2d": "Convolution2DFunction",
        "BatchNorm2d": "FixedBatchNormalization",
        "relu": "ReLU",
        "add": "Add",
        "adaptive_avg_pool2d": "AveragePooling2D",
        "reshape": "Reshape",
        "Linear": "LinearFunction",
    }
    calls = tiny.profile(model, images[:1], "infer")["calls"]
    assert [names[call["type"]] for call in calls] == expected["calls"].tolist()


def test_the_plain_resnet_makes_66_calls():
    model = hotlap.load_workload("resnet20-plain", device="cpu").model
    types = Counter(call["type"] for call in tiny.profile(model, torch.ones(2, 3, 32, 32))["calls"])
    assert [types[name] for name in ("Conv2d", "BatchNorm2d", "relu", "add")] == [21, 21, 19, 2]
    assert types.total() == 66


def test_a_chainer_classifier_loads_and_another_model_is_refused():
    arrays = {"0/W": np.ones((2, 3)), "0/b": np.arange(2.0), "unused/W": None, "1/N": np.array(7)}
    arrays |= {
        f"1/{name}": np.full(2, i)
        for i, name in enumerate(("gamma", "beta", "avg_mean", "avg_var"))
    }
    np.savez("saved.npz", **{f"predictor/{key}": value for key, value in arrays.items()})
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    load_weights(model, Path("saved.npz"))
    assert [tensor.flatten()[-1].item() for tensor in model.state_dict().values()] == [
        1,
        1,
        0,
        1,
        2,
        3,
        7,
    ]
    with pytest.raises(hotlap.BadInput, match="doesn't fit"):
        load_weights(tiny.mlp(), Path("saved.npz"))


def test_a_product_in_place_counts_as_any_other():
    model = tiny.Function(lambda _, x: torch.zeros(4, 4).addmm_(x, x.T))
    assert flops(model, torch.randn(4, 8), "infer")[0] == 2 * 4 * 8 * 4
