"""`export`, model files as targets, and Netron."""

import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
import torch
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.cli import main


def export(model, data, formats=(), **options):
    return hotlap.export(Workload(model, data), formats, out="run", progress=False, **options)


def test_each_format_made_from_batch_1_matches_eager_without_hotlap():
    model = tiny.convnet(dropout=0.5)
    formats = "onnx,pt2,torchscript,openvino,tensorrt"
    rows = export(model, tiny.batches(tiny.images(), 1), formats).to_dict()["models"]
    assert model.training
    assert [list(row["errors"]) for row in rows[:4]] == [["1", "2", "7"]] * 4
    assert rows[4]["artifact"] is None
    assert "TensorRT needs a CUDA GPU" in rows[4]["reason"]

    inputs = torch.randn(5, 3, 8, 8)
    expected = model.eval()(inputs).detach()
    for outputs in (
        torch.from_numpy(tiny.in_onnx_runtime("run/model.onnx", inputs)),
        torch.from_numpy(tiny.in_openvino("run/model.xml", inputs)),
        torch.export.load("run/model.pt2").module()(inputs)[0],
        torch.jit.load("run/model.torchscript.pt")(inputs),
        hotlap.load("run")(inputs),
        hotlap.load("run/model.xml")(inputs),
    ):
        torch.testing.assert_close(outputs.detach(), expected)


def test_a_file_that_is_wrong_at_another_batch_size_is_not_kept():
    def scaled(_, x):
        return x * (2 if not torch.compiler.is_exporting() and len(x) == 7 else 1)

    with pytest.raises(hotlap.HotlapError, match=r"at batch size 7, .* by \d+%"):
        export(tiny.Before(scaled), tiny.vectors(), "pt2")
    assert not Path("run").exists()


def test_a_model_that_fixes_its_batch_size_is_kept_and_says_so():
    model = tiny.Before(lambda _, x: x * len(x))
    (row,) = export(model, tiny.vectors(), "pt2").to_dict()["models"]
    assert (list(row["errors"]), row["reason"][:19]) == (["32"], "Its sizes are fixed")


def test_unfused_keeps_batch_norm_and_dropout():
    model = tiny.convnet(dropout=0.3)
    export(model, tiny.images(), unfused=True)
    types = [node.op_type for node in onnx.load("run/model.onnx").graph.node]
    assert [name for name in types if name in ("Conv", "BatchNormalization", "Dropout")] == [
        "Conv",
        "BatchNormalization",
        "Dropout",
        "Conv",
    ]
    inputs = torch.randn(3, 3, 8, 8)
    expected = model.eval()(inputs).detach()
    np.testing.assert_allclose(tiny.in_onnx_runtime("run/model.onnx", inputs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("export resnet20 --format onxx", "Did you mean 'onnx'"),
        ("export resnet20 --out model.onnx", "--out is the folder"),
        ("export resnet20 --unfused --set int8=static", "--unfused"),
        ("profile missing.onnx", "model file not found"),
        ("profile broken.onnx", "damaged"),
        ("profile broken.pt2", "damaged"),
        ("train broken.onnx", "can't be trained"),
    ],
)
def test_bad_input_is_named(arguments, said, capsys):
    for name in ("broken.onnx", "broken.pt2"):
        Path(name).write_text("not a model")
    assert main(arguments.split()) == 2
    assert said in capsys.readouterr().err


@pytest.fixture
def own_onnx():
    """With its weights in a second file, as PyTorch saves by default."""
    model = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 3)).eval()
    batch = {0: torch.export.Dim("batch")}
    torch.onnx.export(model, (torch.randn(2, 8),), "own.onnx", dynamic_shapes=(batch,))
    assert Path("own.onnx.data").exists()
    return model


def test_an_onnx_file_is_a_target(own_onnx):
    variants = ["engine=openvino", "int8=dynamic", "compile=on"]
    openvino, int8, compiled = tiny.compare("own.onnx", variants).variants
    assert "outputs match" in openvino.check
    assert int8.footprint.integer_kernels == 2
    assert (compiled.verdict, "ONNX file" in compiled.reason) == ("unavailable", True)
    nodes = hotlap.profile("own.onnx", steps=3, progress=False).to_dict()["nodes"]
    assert [node["layers"][0] for node in nodes] == ["0", "2"]


class TwoInputs(nn.Linear):
    def forward(self, x, *, mask, scale):
        return super().forward(x * mask) * scale


def test_a_pt2_file_as_pytorch_saves_it_is_a_target():
    named = {"mask": torch.ones(4, 8, dtype=torch.int64), "scale": 2}
    torch.export.save(torch.export.export(TwoInputs(8, 3), (torch.randn(4, 8),), named), "own.pt2")
    result = hotlap.profile("own.pt2", steps=3, progress=False).to_dict()
    assert (result["job"]["mode"], result["totals"]["forward_flops"]) == ("infer", 2 * 4 * 8 * 3)
    with pytest.raises(hotlap.BadInput, match="takes only 4×8, 4×8"):
        hotlap.load_workload("own.pt2", batch_size=5)
    with pytest.raises(hotlap.BadInput, match="--normalize doesn't apply: it needs --data"):
        hotlap.load_workload("own.pt2", normalize="imagenet")


def test_a_pt2_file_with_code_for_a_size_is_refused():
    sizes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(tiny.mlp(), (torch.randn(4, 8),), dynamic_shapes=sizes)
    torch.export.save(program, "own.pt2")
    assert hotlap.load_workload("own.pt2", batch_size=5).model(torch.ones(5, 8)).shape == (5, 3)
    with zipfile.ZipFile("own.pt2") as good, zipfile.ZipFile("bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(
                name, good.read(name).replace(b'"Symbol(', b"\"open('ran', 'w') and Symbol(")
            )
    with pytest.raises(hotlap.BadInput, match="holds code"):
        hotlap.load_workload("bad.pt2")
    assert not Path("ran").exists()


def test_netron_is_served_on_loopback_and_can_reach_nothing_else():
    Path("a model.onnx").write_bytes(b"the model")
    command = [sys.executable, "-m", "hotlap", "view", "a model.onnx", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            address = viewer.stdout.readline().split()[1]
            assert address.startswith("http://127.0.0.1:")
            with urllib.request.urlopen(address) as page:
                assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")
                assert b'content="/data/a%20model.onnx"' in page.read()
            assert urllib.request.urlopen(f"{address}data/a%20model.onnx").read() == b"the model"
        finally:
            viewer.kill()


def test_telemetry_is_off_before_any_engine_is_imported(monkeypatch):
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        monkeypatch.delenv(name, raising=False)
    script = (
        "import os, sys, hotlap; hotlap.export; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['OPENVINO_TELEMETRY_OPTOUT'], "
        "{'onnxruntime', 'openvino'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 1 set()\n"


def test_an_export_stored_in_format_1_still_loads():
    folder, inputs = Path(__file__).parent / "formats/1/export", torch.arange(16.0).view(2, 8)
    for name in ("model.onnx", "model.xml", "model.pt2"):
        torch.testing.assert_close(hotlap.load(folder / name)(inputs), inputs[:, :3])


def test_a_tolerance_that_would_pass_anything_is_refused():
    with pytest.raises(hotlap.BadInput, match="--tolerance is a fraction"):
        hotlap.export("resnet20", recipe="int8=static", tolerance=5, progress=False)
