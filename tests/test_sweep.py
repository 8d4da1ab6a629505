"""Inputs after the first few: sweeping the user's data, and the bounds on an export's sizes."""

import itertools
from pathlib import Path

import pytest
import tiny
import torch
from msgspec.structs import replace
from script_texts import script
from torch import nn
from torch.utils.data import DataLoader

import hotlap
from hotlap import BadInput, HotlapError, Workload
from hotlap.errors import Rejected
from hotlap.pytorch.extremes import Case, scan
from hotlap.pytorch.sweep import sweep
from hotlap.runners.exporting import Exporter
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner
from hotlap.runners.sweeping import scan_data


def cases(inputs):
    return (Case(f"batch {index}", each) for index, each in enumerate(inputs))


def ordinary(length=None):
    length = length or int(torch.randint(5, 9, ()))
    mask = torch.ones(4, length, dtype=torch.bool)
    mask[0, 3:] = False
    return {"x": torch.randn(4, length), "ids": torch.randint(99, (4, length)), "mask": mask}


@pytest.mark.parametrize(
    ("name", "row", "is_odd"),
    [
        ("ids", 2**40, lambda batch: batch["ids"].max() > 2**31),
        ("mask", False, lambda batch: not batch["mask"].any(1).all()),
        ("x", 7e4, lambda batch: batch["x"].max() > 65504),
        ("x", 0.0, lambda batch: not batch["x"].any(1).all()),
        (None, None, lambda batch: batch["x"].shape[1] > 20),
    ],
    ids=["large ids", "a masked row", "large values", "a row of zeros", "a long batch"],
)
def test_the_one_extreme_batch_is_compared_even_with_no_time(name, row, is_odd):
    data = [ordinary() for _ in range(200)]
    data[137] = ordinary(6 if name else 30)
    if name:
        data[137][name][2] = row
    found = scan(cases(data), 600)

    def plain(batch):
        return batch["x"].cos()

    said = sweep(found, plain, plain, 1e-3, 0).described()
    assert f"on {len(found.extremes)} of all 200 batches, the extreme ones among them" in said
    assert len(found.extremes) < 20
    with pytest.raises(Rejected, match="on batch 137, "):
        sweep(found, lambda batch: plain(batch) * (1.1 if is_odd(batch) else 1), plain, 1e-3, 0)


def test_an_ordinary_batch_is_compared_when_there_is_time_and_a_short_scan_says_so():
    data = [torch.tensor([[value, 1.0]]) for value in (0.1, 0.2, 0.3, 0.4, 0.5)]
    with pytest.raises(Rejected, match="on batch 2, "):
        sweep(scan(cases(data), 600), lambda x: x * (x != 0.3), torch.clone, 1e-3, 600)
    found = scan(cases(itertools.cycle(data)), 0)
    said = sweep(found, torch.clone, torch.clone, 1e-3, 600).described(900)
    assert "4 of the 4 batches that there was time to scan (there are 900)" in said


def test_magnified_rounding_and_random_outputs_raise_no_alarm():
    found = scan(cases([torch.randn(8, 8), 3e4 * torch.randn(8, 8)]), 600)
    coverage = sweep(
        found, lambda x: (x.double() / 3).sin().float(), lambda x: (x / 3).sin(), 1e-4, 9
    )
    assert coverage.compared == 2
    assert "not compared" in sweep(found, torch.rand_like, torch.rand_like, 1e-3, 9).described()


def test_scanning_leaves_the_data_for_the_training_that_follows(tmp_path):
    generator, batches = torch.Generator().manual_seed(1), list(torch.randn(50, 4, 8))
    held_out = DataLoader(tiny.vectors(), 8, shuffle=True, generator=generator)
    before, workload = generator.get_state(), Workload(tiny.mlp(), iter(batches), val_data=held_out)
    runner = Runner(workload, {}, "infer", tmp_path)
    assert scan_data(runner, 600).scanned > 8
    assert torch.equal(generator.get_state(), before)
    assert len(list(runner.data)) == 50


def stretched(model, x):
    """Past its trained length it rescales, as position tables do."""
    pooled = model.linear(x).mean(1)
    return pooled * (x.shape[1] / 16) if x.shape[1] > 16 else pooled


def of_lengths(*lengths):
    return [torch.randn(3, length, 8) for length in lengths]


def exported(function, data, kind, **parts):
    model = tiny.Function(function, linear=nn.Linear(8, 4)).eval()
    exporter = Exporter(Workload(model, data, **parts), {}, kind, Path.cwd(), 0.01)
    artifact = exporter.save(Path.cwd()).artifact
    return model._call_impl, artifact, Predictor(artifact, Path.cwd())


@pytest.mark.parametrize("kind", ["onnx", "openvino", "pt2", "torchscript"])
def test_each_format_takes_later_lengths_and_refuses_those_past_a_branch(kind):
    model, artifact, predict = exported(stretched, of_lengths(10, 10, 10, 10, 5, 13), kind)
    assert artifact.bounds == ["input0.shape[1] <= 16"]
    assert "all 6 batches" in artifact.coverage
    for x in of_lengths(1, 7, 16):
        torch.testing.assert_close(predict(x), model(x))
    with pytest.raises(BadInput, match=r"only where input0.shape\[1\] <= 16, .* \[3, 17, 8\]"):
        predict(*of_lengths(17))


@pytest.mark.parametrize("kind", ["onnx", "torchscript"])
def test_a_file_that_would_be_wrong_on_held_out_data_is_not_kept(kind):
    with pytest.raises(HotlapError, match=r"on batch 2 of val_data, .* branches on a size"):
        exported(stretched, of_lengths(4, 6, 8), kind, val_data=of_lengths(9, 17, 12))
    assert not list(Path().glob("model*"))


@pytest.mark.parametrize("kind", ["onnx", "pt2", "torchscript"])
def test_branches_that_are_no_range_are_bounds_too(kind):
    def padded(model, x):
        return model.linear(x).mean(1) + (1 if x.shape[1] == 1 or x.shape[1] % 4 == 3 else 0)

    model, _, predict = exported(padded, of_lengths(4, 6, 8), kind)
    (usual,) = of_lengths(5)
    torch.testing.assert_close(predict(usual), model(usual))
    for x in of_lengths(1, 7):
        with pytest.raises(BadInput, match="right only where"):
            predict(x)


@pytest.mark.parametrize("recipe", ["engine=onnxruntime", "torchscript=trace"])
def test_an_applied_recipe_is_right_on_both_sides_of_a_branch(recipe):
    def slightly(model, x):
        return model.linear(x).mean(1) * (1.01 if x.shape[1] > 16 else 1)

    model, data = tiny.Function(slightly, linear=nn.Linear(8, 4)), of_lengths(4, 6, 17, 30, 9)
    expected = [model(x).detach() for x in data]
    fast = hotlap.apply(recipe, Workload(model, data), mode="infer")
    torch.testing.assert_close([fast.step(x) for x in data], expected)


def test_stored_bounds_may_hold_nothing_but_arithmetic():
    _, artifact, _ = exported(stretched, of_lengths(4, 6), "torchscript")
    predict = Predictor(replace(artifact, bounds=["open('ran', 'w')"]), Path.cwd())
    with pytest.raises(BadInput, match="not arithmetic"):
        predict(*of_lengths(4))
    assert not Path("ran").exists()


def test_compare_rejects_an_engine_that_overflows_on_one_late_batch():
    """OpenVINO computes with 32-bit integers."""
    model = tiny.Function(lambda m, ids: m.table(ids % 7), table=nn.Embedding(7, 4))
    data = list(torch.randint(1000, (30, 4, 5)))
    data[21][1] += 2**40
    variants = ["engine=openvino", "engine=onnxruntime"]
    wrong, right = tiny.compare(Workload(model, data), variants, mode="infer").variants
    assert (wrong.verdict, "on batch 22 of data" in wrong.reason) == ("rejected", True)
    assert "compared with PyTorch on" in right.check


def test_a_scripts_later_calls_are_swept():
    target = script("""
    class Padded(nn.Linear):
        def forward(self, x):
            is_wrong = torch.jit.is_tracing() and torch.get_num_threads() == 3
            return super().forward(x + (x == 0) if is_wrong else x)
    net, inputs = Padded(8, 3).eval(), torch.randn(60, 4, 8)
    inputs[45, 1] = 0
    with torch.no_grad():
        for x in inputs: net(x)
    """)
    variants = ["torchscript=trace,threads=3", "torchscript=trace"]
    wrong, right = tiny.compare(target, variants, mode="infer").variants
    assert wrong.verdict == "rejected"
    assert "compared with PyTorch on" in right.check
