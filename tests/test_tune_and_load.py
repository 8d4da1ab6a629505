"""`tune` from end to end, and the models that it saves."""

import json
import subprocess
import sys
import time
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

import hotlap
from hotlap import Workload

FORMAT_1 = Path(__file__).parent / "formats" / "1"


class SlowInPython(nn.Module):
    """The sleep is no operator, so any export or trace is far faster."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        time.sleep(0.02)
        return self.inner(x)


def test_an_export_from_batch_1_runs_at_any_size_in_a_new_process():
    model = tiny.convnet().eval()
    workload = Workload(SlowInPython(model), tiny.batches(tiny.images(), 1))
    best = tiny.tune(workload, ["engine"], mode="infer")
    assert best.recipe == {"engine": "onnxruntime"}
    assert best.speedup.low > 3
    assert best.to_dict()["best"]["effects"]["engine"].startswith("CPUExecutionProvider")
    assert best.folder is None
    folder = best.save("run")
    assert tomllib.loads((folder / "recipe.toml").read_text()) == best.recipe

    inputs = [torch.randn(size, 3, 8, 8) for size in (1, 2, 7)]
    torch.save(inputs, "inputs.pt")
    script = (
        "import hotlap, torch; predict = hotlap.load('run'); "
        "torch.save([predict(x) for x in torch.load('inputs.pt')], 'outputs.pt')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    torch.testing.assert_close(torch.load("outputs.pt"), [model(x) for x in inputs])
    with pytest.raises(hotlap.BadInput, match="exported for shapes"):
        hotlap.load("run")(torch.randn(1, 3, 9, 9))

    code = (folder / "plain_pytorch.py").read_text().replace("model.onnx", "run/model.onnx")
    names = {"model": model, "loader": [(inputs[2], None)]}
    exec(code, names)
    torch.testing.assert_close(names["output"], model(inputs[2]))


@pytest.mark.alone
def test_a_training_gain_is_found_and_applied():
    model = tiny.Before(lambda _, x: time.sleep(0.005 if torch.get_num_threads() == 2 else 0.03))
    workload = Workload(model, tiny.SlowSamples(0))
    if hotlap.machine.limits.usable_cores() < 2:
        pytest.skip("needs two cores")
    best = tiny.tune(workload, ["threads", "channels_last"], out="run")
    assert best.recipe == {"threads": 2}
    assert [each["knob"] for each in best.to_dict()["best"]["contributions"]] == ["threads"]
    assert hotlap.apply("run/recipe.toml", workload).optimizer is not None
    assert torch.get_num_threads() == 2
    with pytest.raises(hotlap.BadInput, match="holds no model"):
        hotlap.load("run")


def saved(workload, recipe):
    """The model that tune saves when the recipe is all there is."""
    best = tiny.tune(workload, [], mode="infer", recipe=recipe, out="run")
    assert best.speedup is None
    assert "Keep the baseline" in str(best)
    return hotlap.load("run"), best


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("", "pt2"),
        ("channels_last=on,threads=2,compile=on", "pt2"),
        ("torchscript=script", "torchscript"),
        ("torchscript=trace,channels_last=on,amp=bf16", "torchscript"),
    ],
)
def test_each_kind_of_model_file_matches_eager(recipe, kind):
    model = tiny.convnet().eval()
    workload = Workload(model, tiny.batches(tiny.images(), 2))
    predict, best = saved(workload, recipe)
    assert best.to_dict()["artifact"]["kind"] == kind
    inputs = torch.randn(7, 3, 8, 8)
    torch.testing.assert_close(
        predict(inputs), model(inputs), rtol=0, atol=0.02 if "amp" in recipe else 1e-5
    )
    assert torch.get_num_threads() == 1
    if not recipe:
        assert hotlap.apply(best.recipe, workload).optimizer is None, "the recipe knows its mode"


@dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 4), nn.Linear(4, 2)

    def forward(self, input_ids, mask, labels=None):
        logits = self.head((self.table(input_ids) * mask[..., None]).sum(1))
        return Output(
            logits, None if labels is None else nn.functional.cross_entropy(logits, labels)
        )


def text_batch(size, length):
    ids, labels = torch.randint(10, (size, length)), torch.randint(2, (size,))
    return {"input_ids": ids, "mask": torch.rand(size, length), "labels": labels}


@pytest.mark.parametrize("recipe", ["engine=onnxruntime", ""])
def test_dict_batches_of_varying_length_and_a_dataclass_output(recipe):
    model = Text()
    predict, _ = saved(Workload(model, [text_batch(2, n) for n in (3, 5, 4)]), recipe)
    batch = text_batch(3, 9)
    expected = model(**batch).logits
    torch.testing.assert_close(predict(**batch).logits, expected)
    torch.testing.assert_close(predict(batch)["logits"], expected)
    with pytest.raises(hotlap.BadInput, match="mask"):
        predict(input_ids=batch["input_ids"])


class Branching(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T if x.sum() > 0 else -x @ self.weight.T


def test_a_model_that_torch_export_refuses_is_scripted():
    model = Branching(8, 3)
    predict, _ = saved(Workload(model, [torch.ones(2, 8)]), "")
    torch.testing.assert_close(predict(-torch.ones(2, 8)), model(-torch.ones(2, 8)))


def test_a_model_file_with_a_pickle_in_it_is_refused():
    saved(Workload(tiny.mlp(), tiny.vectors()), "")
    with zipfile.ZipFile("run/model.pt2", "a") as archive:
        archive.writestr("model/data/constants/opaque_obj_0", b"anything")
    with pytest.raises(hotlap.BadInput, match="more than a graph and tensors"):
        hotlap.load("run")


@pytest.mark.alone
def test_a_variant_that_hangs_cannot_hold_tune_past_its_budget():
    model = tiny.Before(lambda *_: time.sleep(3600 if torch.get_num_threads() > 1 else 0))
    best = tiny.tune(Workload(model, tiny.vectors()), ["threads"], budget=10)
    assert best.recipe == {}
    assert best.to_dict()["elapsed_seconds"] < 11


def test_a_run_stored_in_format_1_still_opens():
    inputs = torch.arange(16.0).view(2, 8)
    torch.testing.assert_close(hotlap.load(FORMAT_1 / "tune")(inputs), inputs[:, :3])
    for folder in set(FORMAT_1.iterdir()) - {FORMAT_1 / "study"}:
        stored = json.loads((folder / "result.json").read_text())
        record = hotlap.results.folder.read_record(folder)
        assert_contains(hotlap.Result(record, folder).to_dict(), stored)
        assert stored["job"]["target"] in str(hotlap.Result(record, folder))


def assert_contains(now, stored):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(now[key], value)
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_contains(*pair)
    else:
        assert now == stored


@pytest.mark.parametrize(("text", "said"), [('{"format": 99}', "newer"), ('{"form', "damaged")])
def test_a_newer_or_damaged_result_is_refused(text, said):
    Path("result.json").write_text(text)
    with pytest.raises(hotlap.BadInput, match=said):
        hotlap.load(".")


def test_the_trained_resnet20_keeps_its_published_accuracy(real_data, unpacked):
    workload = hotlap.load_workload(
        "resnet20-pad",
        mode="infer",
        data=unpacked,
        weights=real_data / "resnet20-cifar10.safetensors",
        normalize="imagenet",
        batch_size=1,
    )
    options = {"mode": "infer", "pairs": 1, "budget": 600, "progress": False}
    result = hotlap.compare(workload, "engine=onnxruntime", **options)
    assert result.baseline.metric == pytest.approx(0.9173, abs=1e-9)
    assert result.variants[0].metric == pytest.approx(0.9173, abs=2e-4)
