"""Models and batches on which a conversion, a check or a count could go wrong unseen."""

import time

import pytest
import tiny
import torch
from tiny import Function
from torch import nn
from torch.utils.data import DataLoader

import hotlap
from hotlap import Workload

X = torch.randn(4, 8)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda _, x: (x, torch.distributions.Normal(x, 1, validate_args=False)), "holds a Normal"),
        (lambda _, x: x * 2 if x.max() > 100 else x, "reads a tensor's value"),
    ],
)
def test_a_trace_that_would_fix_a_value_is_refused(function, said):
    (row,) = tiny.compare(
        Workload(Function(function), X), "torchscript=trace", mode="infer"
    ).variants
    assert (row.verdict, said in row.reason) == ("failed", True)


def loop_over_samples(_, x):
    return sum(x[index] for index in range(x.size(0)))


def test_a_trace_is_never_used_at_a_size_that_it_is_wrong_for():
    longer = torch.randn(9, 8)
    workload = Workload(Function(loop_over_samples), X)
    tiny.tune(workload, [], mode="infer", recipe="torchscript=trace", out="run")
    torch.testing.assert_close(hotlap.load("run")(X), X.sum(0))
    with pytest.raises(hotlap.BadInput, match="exported for shapes"):
        hotlap.load("run")(longer)
    fast = hotlap.apply("torchscript=trace", workload, mode="infer")
    torch.testing.assert_close([fast.step(X), fast.step(longer)], [X.sum(0), longer.sum(0)])


def test_masked_logits_do_not_hide_an_error():
    def masked(_, x):
        return (x * (1.5 if tiny.marked() else 1)).masked_fill(torch.eye(4, 8).bool(), -1e9)

    wrong, right = tiny.compare(
        Workload(Function(masked), X), ["threads=3", "threads=2"], mode="infer"
    ).variants
    assert "differ by 50%" in wrong.reason
    assert right.speedup is not None


def test_a_model_compiled_in_place_is_not_measured_as_eager():
    model = tiny.mlp()
    model.compile()
    with pytest.raises(hotlap.BadInput, match=r"module\.compile"):
        tiny.compare(Workload(model, X), "threads=2")


def test_an_optimizer_instance_keeps_its_attributes_and_may_have_a_scheduler():
    model = tiny.mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    (row,) = tiny.compare(
        Workload(model, tiny.vectors(), optimizer=optimizer), "threads=2"
    ).variants
    assert row.speedup is not None, row.reason


def test_a_job_that_only_fits_in_float32_is_still_compared():
    def hoard(_, x):
        held = []
        while x.dtype == torch.float64 and len(held) < 40:
            held.append(torch.ones(2**24))
            time.sleep(0.01)

    result = tiny.compare(Workload(tiny.Before(hoard), X), "threads=2", max_memory=1536 * 2**20)
    assert result.variants[0].speedup is not None


@pytest.mark.parametrize(
    "collate",
    [
        lambda items: (torch.stack(items, 1),) * 2,
        lambda items: (items, None),
        lambda items: object(),
    ],
    ids=["time first", "a list of images", "an object"],
)
def test_samples_are_counted_whatever_the_batch_looks_like(collate):
    loader = DataLoader([torch.ones(5, 2)] * 12, 4, collate_fn=collate)
    workload = Workload(tiny.mlp(), loader, step=lambda model, _: model(X).sum())
    assert hotlap.train(workload, progress=False).to_dict()["epochs"][0]["samples"] == 12


def test_a_profile_counts_a_whole_batch_and_copes_with_torch_func():
    def run(self, x):
        return torch.func.grad(lambda y: self.inner(y).tanh().sum())(x)

    data = DataLoader(torch.randn(10 * 4 + 1, 8), 4)
    result = tiny.profile(Function(run, inner=nn.Linear(8, 3)), data)
    assert result["layer"]["inner"]["forward_flops"] == 2 * 4 * 8 * 3
    assert any("torch.func" in note for note in result["notes"])
