"""Planted delays are found where they were planted."""

import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
from tiny import Function, SlowBackward, spin
from torch import nn
from torch.utils.checkpoint import checkpoint

from hotlap import HotlapError, Workload
from hotlap.machine import devices, timers
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.layer_times import LayerTimes
from hotlap.profiling.sites import find_sites
from hotlap.runners.runner import Runner

pytestmark = pytest.mark.alone

X = torch.randn(4, 8)


class SlowLoader:
    def __iter__(self):
        while True:
            spin(0.06)
            yield X


class SlowOptimizer(torch.optim.SGD):
    def step(self):
        spin(0.05)
        super().step()


def slow_forward(seconds):
    return tiny.Before(lambda *_: spin(seconds), nn.Linear(8, 8))


def slow_backward(seconds):
    return Function(
        lambda self, x: SlowBackward.apply(self.inner(x), seconds), inner=nn.Linear(8, 8)
    )


def test_delays_in_the_loader_a_forward_a_backward_and_the_optimizer():
    model = nn.Sequential(nn.Linear(8, 8), slow_forward(0.08), slow_backward(0.07), nn.Linear(8, 3))
    result = tiny.profile(model, SlowLoader(), optimizer=SlowOptimizer, steps=8)
    planted = {"data": 0.06, "forward": 0.08, "backward": 0.07, "optimizer": 0.05}
    assert {name: result["phases"][name] for name in planted} == pytest.approx(planted, rel=0.1)
    assert sum(result["phases"].values()) == pytest.approx(result["step"]["seconds"], rel=0.01)
    layer = result["layer"]
    assert layer["1"]["own_forward_seconds"] == pytest.approx(0.08, rel=0.1)
    assert layer["2"]["backward_seconds"] == pytest.approx(0.07, rel=0.1)
    assert layer[""]["forward_seconds"] == pytest.approx(0.08, rel=0.1)
    elsewhere = [layer["1"]["backward_seconds"], layer["2"]["forward_seconds"]]
    elsewhere += [layer[p][f"{d}_seconds"] for p in "03" for d in ("forward", "backward")]
    assert max(elsewhere) < 0.007
    assert {"input-bound", "optimizer-heavy", "hot-layer"} <= result["finding"].keys()
    assert result["finding"]["input-bound"]["max_gain"] == pytest.approx(0.26 / 0.2, rel=0.05)
    assert (result["step"]["count"], result["step"]["samples"]) == (8, 4)


@dataclass
class Boxed:
    value: torch.Tensor


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.inner = wrap, nn.Linear(8, 8)

    def forward(self, *, x):
        self.kept = SlowBackward.apply(self.inner(x), 0.03)
        return self.wrap(self.kept)


def test_backward_time_lands_on_the_module_whatever_it_returns():
    wraps = [lambda t: {"t": t}, lambda t: [t], Boxed, lambda t: (t, None), lambda t: None]

    def run(self, x):
        for part in self.parts:
            part(x=x)
            x = part.kept
        return x

    layer = tiny.profile(Function(run, parts=nn.ModuleList(map(Returning, wraps))), X)["layer"]
    for index in range(5):
        row = layer[f"parts.{index}"]
        assert row["backward_seconds"] == pytest.approx(0.03, rel=0.3)
        assert (row["input_shapes"], row["output_shapes"]) == ([[4, 8]], [[4, 8]] * (index < 4))
    assert layer["parts"]["calls"] == 0
    assert layer["parts"]["backward_seconds"] == pytest.approx(0.15, rel=0.3)


def test_a_users_hooks_count_as_their_layers_time():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    model[0].register_forward_hook(lambda *_: spin(0.03))
    model[1].register_full_backward_hook(lambda *_: spin(0.04))
    model[2].register_forward_hook(
        lambda _, __, out: out.register_hook(lambda _: spin(0.05)) and None
    )
    layer = tiny.profile(model, X)["layer"]
    found = (layer["0"]["forward_seconds"], *(layer[p]["backward_seconds"] for p in "12"))
    assert found == pytest.approx((0.03, 0.04, 0.05), rel=0.3)


def test_a_layer_called_through_forward_is_not_lost():
    model = Function(lambda self, x: self.slow.forward(x), slow=slow_forward(0.03))
    row = tiny.profile(model, X)["layer"]["slow"]
    assert (row["calls"], row["parameters"], row["forward_flops"]) == (1, 72, 512)
    assert row["forward_seconds"] == pytest.approx(0.03, rel=0.3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_as_backward(reentrant):
    def run(self, x):
        return self.last(checkpoint(self.block, self.first(x), use_reentrant=reentrant))

    block = nn.Sequential(slow_forward(0.03), slow_backward(0.05), nn.Tanh())
    result = tiny.profile(
        Function(run, first=nn.Linear(8, 8), block=block, last=nn.Linear(8, 3)), X
    )
    recomputed, slow = result["layer"]["block.0"], result["layer"]["block.1"]
    assert recomputed["calls"] == 1
    assert recomputed["forward_seconds"] == pytest.approx(0.03, rel=0.3)
    assert recomputed["backward_seconds"] == pytest.approx(0.03, rel=0.3)
    assert slow["backward_seconds"] == pytest.approx(0.05, rel=0.3)
    assert (recomputed["forward_flops"], recomputed["backward_flops"]) == (512, 3 * 512)


def test_call_order_has_a_row_for_each_call_and_marks_the_hot_one():
    def run(self, x):
        return self.shared(torch.relu(self.shared(x)) + x)

    class Shared(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            spin(0.03 if self.calls % 2 == 0 else 0)
            return x

    calls = tiny.profile(Function(run, shared=Shared()), X, "infer")["calls"]
    assert [(call["path"], call["hot"]) for call in calls] == [
        ("shared", False),
        ("relu()", False),
        ("add()", False),
        ("shared", True),
    ]


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.relu, self.second = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)

    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        y += x
        return self.relu(y)


def test_watching_changes_no_gradient_and_leaves_no_trace():
    plain, watched = InPlace(), InPlace()
    watched.load_state_dict(plain.state_dict())
    plain(X).square().mean().backward()
    attributes = [set(vars(module)) for module in watched.modules()]
    runner = Runner(Workload(watched, X), {}, "train", Path())
    tree = CallTree("train")
    times = LayerTimes(runner, find_sites(runner), tree)
    times.run(1)
    times.keep()
    for ours, theirs in zip(watched.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    paths = [call.path for call in tree.in_order() if times.means()[call.backward_slot]]
    assert {"first", "relu", "second", "add()"} <= set(paths)
    assert [set(vars(module)) for module in watched.modules()] == attributes
    assert not torch.overrides.has_torch_function((X,))


def test_after_an_error_the_callers_model_is_as_before():
    def fail_once(self, x):
        if self.calls == 12:
            raise KeyError("once")

    model = tiny.Before(fail_once, tiny.convnet(0.5))
    model.inner[1].eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    data, rng = tiny.images(), torch.get_rng_state()
    with pytest.raises(HotlapError, match=r"(?s)once.*in fail_once"):
        tiny.profile(model, data)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [module.training for module in model.inner] == [True, False] + [True] * 6
    assert torch.equal(torch.get_rng_state(), rng)
    assert not any(module._forward_hooks for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


class FakeDevice:
    """Work only takes time when something waits for it."""

    def __init__(self):
        self.queued = self.done = 0.0
        self.waits = 0

    def synchronize(self, _):
        self.waits += 1
        self.done = self.queued

    def event(self, **_):
        device = self

        class Event:
            def record(self, stream):
                self.at = device.queued

            def elapsed_time(self, other):
                assert device.done >= other.at, "read before it was reached"
                return 1000 * (other.at - self.at)

        return Event()


@pytest.mark.parametrize("kind", ["mps", "cuda"])
def test_on_a_device_that_runs_behind_compute_is_charged_to_its_phase(monkeypatch, kind):
    device = FakeDevice()

    def queue(*_):
        device.queued += 2.0

    runner = Runner(Workload(nn.Sequential(tiny.Before(queue)), X), {}, "train", Path())
    monkeypatch.setattr(devices, "synchronize", device.synchronize)
    monkeypatch.setattr(time, "perf_counter", lambda: device.done)
    monkeypatch.setattr(torch.cuda, "Event", device.event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    runner.timer = timers.timer_for(torch.device(kind))
    phases = runner.advance(3, phases=True).phases
    assert {name: seconds for name, seconds in phases.items() if seconds} == {"forward": 6.0}

    tree, device.waits = CallTree("train"), 0
    times = LayerTimes(runner, find_sites(runner), tree)
    times.run(3)
    times.keep()
    own = {call.path: times.means()[call.forward_slot] for call in tree.calls}
    assert {path: seconds for path, seconds in own.items() if seconds} == {"0": 2.0}
    assert kind != "cuda" or device.waits == 3, "events need no waiting inside a block"


def test_compare_gives_each_variants_phases():
    model = tiny.Before(lambda *_: spin(0.01 if tiny.marked() else 0.04))
    result = tiny.compare(Workload(model, tiny.vectors(), optimizer=SlowOptimizer), "threads=3")
    found = [
        (row.phases.forward, row.phases.optimizer) for row in (result.baseline, *result.variants)
    ]
    assert found == [pytest.approx(each, abs=0.015) for each in ((0.04, 0.05), (0.01, 0.05))]
    assert "Optimizer" in str(result)


@pytest.mark.gpu
def test_a_cuda_profile_has_kernels_and_memory():
    result = tiny.profile(tiny.convnet().cuda(), tiny.images())
    kernels = [operator for operator in result["operators"] if operator["kernel"]]
    assert any("0" in kernel["layers"] for kernel in kernels)
    assert result["memory"]["activations"] > 0
    assert result["layer"]["0"]["backward_seconds"] > 0
