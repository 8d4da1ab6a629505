"""Variants that are wrong are rejected, and those that are right are not."""

import pytest
import tiny
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hotlap import Workload

PASSED = {"faster", "slower", "same", "unresolved"}


def in_autocast():
    return torch.is_autocast_enabled("cpu")


def test_every_exact_training_knob_passes_on_a_net_with_batch_norm_and_dropout():
    variants = [
        "threads=2,allocator=on,workers=1,prefetch=3",
        "channels_last=on,fused_optimizer=on",
        "channels_last=on,torchscript=script",
        "torchscript=trace",
    ]
    result = tiny.compare(Workload(tiny.convnet(0.3), DataLoader(tiny.images(), 8)), variants)
    assert [row.name for row in result.variants] == variants
    for row in result.variants:
        assert row.verdict in PASSED, row.reason
        assert "gradients and updates match" in row.check
        assert row.effects.keys() == row.recipe.keys()
        assert not any("no effect" in effect for effect in row.effects.values())


def test_random_draws_still_match_when_the_baseline_has_a_recipe():
    workload = Workload(tiny.convnet(0.3), tiny.images())
    variants = ["threads=2", "channels_last=off"]
    for row in tiny.compare(workload, variants, recipe="channels_last=on").variants:
        assert row.verdict in PASSED, row.reason


def test_amp_passes_in_training_and_says_what_it_checked():
    workload = Workload(tiny.mlp(), tiny.batches(tiny.vectors()))
    for row in tiny.compare(workload, ["amp=bf16", "amp=fp16"]).variants:
        assert row.verdict in PASSED, row.reason
        assert row.risk == "approximate"
        assert "mean loss over 12 steps" in row.check
        assert "accuracy was not checked" in row.check
        assert row.effects["amp"].startswith(f"ran in {row.recipe['amp']}")


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize(("factor", "said"), [(-3.0, "outputs differ by"), (torch.nan, "NaN")])
def test_quick_but_wrong_under_autocast(mode, factor, said):
    model = tiny.Before(lambda _, x: x * factor if in_autocast() else x)
    (row,) = tiny.compare(Workload(model, tiny.vectors()), "amp=bf16", mode=mode).variants
    assert (row.verdict, row.speedup) == ("rejected", None)
    assert said in row.reason
    assert "%" in row.reason


def test_an_error_on_only_one_batch_is_found():
    model = tiny.Before(lambda self, x: x * 1.01 if tiny.marked() and self.calls == 3 else x)
    (row,) = tiny.compare(Workload(model, tiny.vectors()), "threads=3", mode="infer").variants
    assert row.verdict == "rejected"
    assert "batch 3" in row.reason


class WrongGradient(nn.Linear):
    def forward(self, x):
        weight = self.weight
        if tiny.marked():
            weight = 0.5 * weight + 0.5 * weight.detach()
        return nn.functional.linear(x, weight, self.bias)


def test_right_outputs_with_a_wrong_gradient():
    (row,) = tiny.compare(Workload(WrongGradient(8, 3), tiny.vectors()), "threads=3").variants
    assert row.verdict == "rejected"
    assert "gradient of weight is off by 50%" in row.reason


class WrongUpdate(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = 0.11 if tiny.marked() else 0.1
        super().step()


def test_right_gradients_with_a_wrong_update():
    workload = Workload(tiny.mlp(), tiny.vectors(), optimizer=WrongUpdate)
    (row,) = tiny.compare(workload, "threads=3").variants
    assert row.verdict == "rejected"
    assert "update of 0.weight is off by 10%" in row.reason


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count = self.count + 1
        return self.linear(x) * self.count


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_a_reassigned_buffer_is_rejected_when_traced_and_only_then(mode):
    variants = ["torchscript=trace", "threads=2"]
    traced, eager = tiny.compare(Workload(Counting(), tiny.vectors()), variants, mode=mode).variants
    assert traced.verdict == "rejected"
    assert eager.verdict in PASSED


def test_accuracy_is_held_to_the_tolerance():
    def nudge(_, x):
        return x + 0.2 * torch.eye(8)[0] if in_autocast() else x

    held_out = tiny.vectors(2000)
    workload = Workload(tiny.Before(nudge, tiny.trained_mlp()), tiny.vectors(), val_data=held_out)
    result = tiny.compare(workload, "amp=bf16", mode="infer")
    inputs, labels = held_out.tensors
    nudged = (inputs[:, :3] + torch.tensor([0.2, 0, 0])).bfloat16()
    expected = (nudged.argmax(1) == labels).double().mean().item()
    assert result.baseline.metric == 1.0
    assert result.variants[0].metric == pytest.approx(expected, abs=0.002)
    assert result.variants[0].verdict == "rejected"
    assert "--tolerance" in result.variants[0].reason
    lenient = tiny.compare(workload, "amp=bf16", mode="infer", tolerance=0.2)
    assert lenient.variants[0].verdict in PASSED


def test_a_held_out_set_sorted_by_class_is_not_taken_for_an_untrained_model():
    inputs, labels = tiny.vectors(600).tensors
    inputs, labels = inputs[labels.argsort()], labels.sort().values
    inputs[::5] *= -1  # which makes a fifth of the answers wrong
    model = tiny.Before(lambda *_: tiny.spin(0.08), tiny.trained_mlp())
    held_out = DataLoader(torch.utils.data.TensorDataset(inputs, labels), 12)
    result = tiny.compare(Workload(model, inputs, val_data=held_out), "pin_memory=on", mode="infer")
    assert (result.baseline.metric, result.to_dict()["accuracy_checked"]) == (
        pytest.approx(0.8),
        True,
    )


def test_a_users_metric_is_averaged_over_samples_not_batches():
    inputs, targets = torch.randn(50, 8), torch.randn(50, 3)
    model, data = tiny.mlp(), torch.utils.data.TensorDataset(inputs, targets)
    workload = Workload(model, data, val_data=data, metric=nn.functional.l1_loss)
    result = tiny.compare(workload, "threads=2", mode="infer")
    expected = (model(inputs) - targets).abs().mean().item()
    assert result.baseline.metric == pytest.approx(expected, rel=1e-5)
    assert result.variants[0].metric == pytest.approx(expected, rel=1e-5)


class Stream(IterableDataset):
    def __init__(self, sharded=False, shuffled=False, endless=False):
        self.data, self.options = tiny.vectors(), (sharded, shuffled, endless)

    def __iter__(self):
        import itertools
        import random

        sharded, shuffled, endless = self.options
        order, info = list(range(len(self.data))), get_worker_info()
        if shuffled:
            random.SystemRandom().shuffle(order)
        if sharded and info:
            order = order[info.id :: info.num_workers]
        return (self.data[i] for i in (itertools.cycle(order) if endless else order))


@pytest.mark.parametrize(
    "options", [{}, {"shuffled": True}, {"endless": True}, {"sharded": True, "endless": True}]
)
def test_duplicated_samples_are_not_sold_as_a_speed_up(options):
    workload = Workload(tiny.mlp(), Stream(**options), val_data=Stream(**options))
    (row,) = tiny.compare(workload, "workers=2", mode="infer").variants
    if options.get("sharded"):
        assert row.verdict in PASSED
    else:
        assert row.verdict == "rejected"
        assert "duplicate" in row.reason


def test_a_knob_that_changes_nothing_says_so():
    workload = Workload(tiny.mlp(), tiny.vectors())
    layout, threads = tiny.compare(workload, ["channels_last=on", "threads=1"]).variants
    assert "channels_last had no effect" in layout.reason
    assert "threads had no effect" in threads.reason


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_knobs_are_unavailable_with_the_reason():
    variants = ["pin_memory=on", "cudnn_autotune=on", "tf32=on", "device=cuda"]
    rows = tiny.compare(Workload(tiny.mlp(), tiny.vectors()), variants).variants
    assert [(row.verdict, "CUDA" in row.reason) for row in rows] == [("unavailable", True)] * 4
