"""Errors that one norm over a whole output would hide, and rounding that must raise no alarm."""

import copy
import math

import pytest
import tiny
import torch
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.errors import Rejected
from hotlap.pytorch.closeness import (
    LOOSE_OUTPUT_BOUND,
    OUTPUT_BOUND,
    output_error,
    pooled,
    worst_gap,
)
from hotlap.runners.runner import Runner
from hotlap.trials import checks, reference

EXACT = 1e-4


def in_one_norm(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def pixels_and_scores(samples):
    return torch.cat([500 * torch.rand(samples, 4), torch.rand(samples, 1)], 1)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_ruined_channel_beside_large_ones_is_named(dim):
    expected = pixels_and_scores(200).view(2, 100, 5).movedim(2, dim)
    ours = expected.clone()
    ours.select(dim, 4).zero_()
    assert in_one_norm(ours, expected) < 0.002
    gap = worst_gap([expected, ours], [expected, expected])
    assert gap.error > LOOSE_OUTPUT_BOUND
    assert gap.what == f"channel 4 (in dimension {dim}) of output 1 is off by 100%"


def test_a_small_channel_shows_over_many_batches_of_one():
    expected = pixels_and_scores(40)
    ours = (expected / 2).round() * 2
    together = (pooled([[row] for row in each.split(1)]) for each in (ours, expected))
    assert worst_gap(*together).what.startswith("channel 4 of the output is off by 100%")


def test_one_wrong_embedding_among_many_is_named_with_its_cosine():
    expected = nn.functional.normalize(torch.randn(4000, 32))
    ours = expected.clone()
    ours[77] *= -1
    assert in_one_norm(ours, expected) < OUTPUT_BOUND
    gap = worst_gap([ours], [expected])
    assert gap.error > LOOSE_OUTPUT_BOUND
    assert gap.what == "sample 77 of the output is off by 200%, at a cosine of -1.0000"


def test_other_classes_are_seen_under_an_offset_that_all_scores_share():
    scores = 6 * torch.eye(10).repeat(5, 1)
    ours, expected = scores.roll(1, 1) - 100, scores - 100
    assert in_one_norm(ours, expected) < OUTPUT_BOUND
    gap = worst_gap([ours], [expected])
    assert gap.error > LOOSE_OUTPUT_BOUND
    assert "another class in 50 of 50 rows" in gap.what


def test_tokens_must_be_equal_however_near_their_numbers_are():
    expected = torch.randint(40_000, 50_000, (8, 500))
    ours = expected.clone()
    ours[3, 9] += 1
    assert EXACT < output_error([ours], [expected]) < OUTPUT_BOUND
    assert "1 of the 4,000 values" in worst_gap([ours], [expected]).what
    assert output_error([expected + 1], [expected]) == 1
    assert output_error([torch.tensor([2**53 + 1])], [torch.tensor([2**53])]) == 1


def test_infinities_and_nan_must_be_in_the_same_places():
    expected = torch.tensor([[1.0, -math.inf], [math.nan, 3e30]])
    assert output_error([expected.clone()], [expected]) == 0
    assert output_error([expected * 1.5], [expected]) == pytest.approx(0.5)
    assert output_error([expected.nan_to_num()], [expected]) == math.inf


class Awkward(nn.Module):
    """Channels that are zero, constant, cancelled, nearly dead, and rare probabilities."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64))

    def forward(self, x):
        h = self.body(x).to(x.dtype)
        first = h[:, :1]
        odd = [0 * first, 0 * first + 1e-3, (first + 3) * 0.1 - first * 0.1 - 0.3]
        return [torch.cat([h, *odd], 1), (h - 0.3).relu(), (9 * h).softmax(1), h[:, :3]]


@pytest.mark.parametrize("samples", [1, 2, 7, 64])
def test_rounding_raises_no_alarm(samples):
    for _ in range(10):
        model, x = Awkward().requires_grad_(False), torch.randn(samples, 8)
        expected = model(x)
        precise = [each.float() for each in copy.deepcopy(model).double()(x.double())]
        assert output_error(precise, expected) < EXACT
        with torch.autocast("cpu", torch.bfloat16):
            assert 0 < output_error(model(x), expected) < OUTPUT_BOUND


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.box, self.score = nn.Linear(32, 4), nn.Linear(32, 1)

    def forward(self, x):
        h = self.body(x)
        return torch.cat([900 * self.box(h).sigmoid(), self.score(h).sigmoid()], 1)


def test_int8_chooses_a_form_that_keeps_a_small_channel():
    model, data = Detector().eval(), list(torch.randn(24, 4, 8))
    expected = model(data[0]).detach()
    fast = hotlap.apply("int8=static", Workload(model, data), mode="infer")
    torch.testing.assert_close(fast.step(data[0])[:, 4], expected[:, 4], atol=0.02, rtol=0)
    assert fast._runner.settings.backend.footprint().integer_kernels


def test_knobs_that_spoil_only_a_small_channel_are_rejected():
    def spoiled(_, x):
        factor = 0.5 if torch.is_autocast_enabled("cpu") else 1.02 if tiny.marked() else 1
        return torch.cat([900 * x[:, 1:], factor * x[:, :1]], 1)

    workload = Workload(tiny.Function(spoiled), tiny.vectors(96))
    exact, approximate = tiny.compare(workload, ["threads=3", "amp=bf16"], mode="infer").variants
    assert "channel 7 of the output is off by 50%" in approximate.reason
    assert "channel 7 of the output is off by" in exact.reason
    assert {exact.verdict, approximate.verdict} == {"rejected"}


def test_batch_norms_own_rounding_in_channels_last_is_allowed_and_no_more(tmp_path):
    """Flat images give long sums of like terms, whose rounding doesn't cancel."""
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 3, 1))
    model[:2].requires_grad_(False)
    data = list(torch.rand(3, 16, 3, 1, 1).repeat(1, 1, 1, 128, 128))

    def runner(recipe):
        return Runner(Workload(copy.deepcopy(model), data), recipe, "train", tmp_path)

    recorded = reference.record(runner({}), tmp_path / "steps", False, True, lambda *_: None)

    def check(recipe, factor=1):
        checked = runner(recipe)
        checked.model[2].register_forward_hook(lambda _, __, output: output * factor)
        return checks.check_exact(checked, recorded, lambda *_: None, recipe)

    assert "gradients and updates match" in check({"channels_last": "on"})
    with pytest.raises(Rejected, match="on batch 1"):
        check({"channels_last": "on"}, 1.01)
    with pytest.raises(Rejected, match="on batch 1"):  # other layouts get no such allowance
        check({}, 1.0005)
