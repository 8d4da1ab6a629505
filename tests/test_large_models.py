"""A large model is checked through sketches, which must catch what whole tensors would."""

from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

from hotlap import Workload
from hotlap.errors import Rejected
from hotlap.runners.runner import Runner
from hotlap.trials import checks, sketches
from hotlap.trials.reference import record

SIDE = 1500


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.randn(SIDE, SIDE),
        lambda: torch.ones(SIDE, SIDE),
        lambda: torch.randn(SIDE, 1) * torch.randn(SIDE),
        lambda: torch.randn(2**20).repeat(3)[: SIDE**2].view(SIDE, SIDE),
        lambda: torch.arange(SIDE**2).eq(SIDE**2 - 1).view(SIDE, SIDE).float(),
    ],
    ids=["noise", "offset", "rank one", "repeating", "one value"],
)
def test_sketches_are_as_far_apart_as_their_tensors(change):
    first = torch.randn(SIDE, SIDE)
    second = (first + 1e-3 * change()).t().contiguous().t()  # the layout makes no difference
    found = (sketches.sketch(first) - sketches.sketch(second)).norm()
    assert found.item() == pytest.approx((first.double() - second).norm().item(), rel=0.04)


def runner(recipe=None, lr=1e-3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1024), nn.Linear(1024, 3))
    model.register_buffer("turns", torch.ones(2, dtype=torch.complex64))
    model.register_buffer("as_pairs", torch.view_as_real(model.turns))
    optimizer = partial(torch.optim.Adam, lr=lr)
    workload = Workload(model, tiny.batches(tiny.vectors()), optimizer=optimizer)
    return Runner(workload, recipe or {}, "train", Path())


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setattr(sketches, "LARGE_MODEL_BYTES", 0)
    return record(runner(), Path("reference"), True, True, lambda *_: None)


def check(variant, reference):
    reference.restore(variant)
    return checks.check_exact(variant, reference, lambda *_: None, {})


def test_right_variants_pass_with_the_start_and_three_gradients_stored(reference):
    assert "updates match" in check(runner({"fused_optimizer": "on"}), reference)
    assert "0.00% from" in checks.check_approximate(runner(), reference, lambda *_: None, 0, False)
    assert 0 < reference.rounding.gradients["2.weight"] < 1e-4
    stored = sum(file.stat().st_size for file in Path("reference").iterdir())
    assert stored < 4.5 * sum(weight.nbytes for weight in runner().model.parameters())


def test_one_wrong_row_of_a_gradient_is_rejected(reference):
    variant = runner()
    wrong = torch.ones(1024, 1).index_fill(0, torch.tensor(7), 30)
    variant.model[2].weight.register_hook(lambda gradient: gradient * wrong)
    with pytest.raises(Rejected, match=r"gradient of 2\.weight"):
        check(variant, reference)


@pytest.mark.parametrize("step", [1, 3])
def test_one_wrong_value_of_an_update_is_rejected(reference, step):
    variant, steps = runner(), []

    def slip(*_):
        steps.append(None)
        variant.model[2].weight.data[-1, -1] += 0.003 * (len(steps) == step)

    variant.optimizer.register_step_post_hook(slip)
    with pytest.raises(Rejected, match=r"update of 2\.weight"):
        check(variant, reference)
