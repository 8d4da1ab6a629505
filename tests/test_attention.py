"""Attention that is written out, against the same model run plainly."""

import copy
import math

import pytest
import torch
from tiny_transformers import SmallGpt, assert_same_training, padded, tuned
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from hotlap.deferred import kernels
from hotlap.knobs.base import NO_EFFECT

FUSED = {"attention": "fused"}
X = torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(0))
REAL = padded()["attention_mask"].bool()
KEYS, QUERIES = REAL[:, None, None], REAL[:, None, :, None]
CAUSAL = torch.ones(16, 16, dtype=torch.bool).tril()


class Written(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.project, self.out = attend, nn.Linear(8, 24), nn.Linear(8, 8)
        self.bias = nn.Parameter(torch.randn(2, 16, 16))

    def forward(self, x):
        q, k, v = self.project(3 * x).view(4, 16, 3, 2, 4).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(self, q, k, v).transpose(1, 2).reshape(4, 16, 8))


def in_place(self, q, k, v):
    scores = q @ k.mT
    scores /= 2
    scores.masked_fill_(~CAUSAL, -math.inf)
    return scores.softmax(-1) @ v


def with_einsum(self, q, k, v):
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) * 0.3).softmax(dim=3)
    return torch.einsum("b h i j, b h j d -> b i h d", weights, v).transpose(1, 2)


def with_bmm(self, q, k, v):
    q, k, v = (each.reshape(8, 16, 4) for each in (q, k, v))
    return torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(2), v).view(4, 2, 16, 4)


def keeping_weights(self, q, k, v):
    self.weights = (q @ k.mT).softmax(-1)
    return self.weights @ v


def of_scores(change):
    return lambda self, q, k, v: F.softmax(change(q @ k.transpose(-2, -1), self), dim=-1) @ v


RECOGNISED = {
    "no scale": of_scores(lambda s, m: s),
    "another scale": of_scores(lambda s, m: s / torch.tensor(7.0).sqrt()),
    "causal": of_scores(lambda s, m: (s * 0.5).masked_fill(CAUSAL == 0, -math.inf)),
    "the other triangle": of_scores(lambda s, m: s.masked_fill(~CAUSAL.T, -1e9)),
    "where": of_scores(lambda s, m: torch.where(KEYS, s, torch.tensor(-1e9)) / 2),
    "added mask": of_scores(lambda s, m: s + (1 - KEYS.float()) * -1e4),
    "two masks": of_scores(lambda s, m: (s + m.bias).masked_fill(~(KEYS & CAUSAL), -1e9)),
    "in place": in_place,
    "einsum": with_einsum,
    "bmm": with_bmm,
    "head mask": lambda m, q, k, v: ((q @ k.mT).softmax(-1) * m.bias[:, :1, :1]) @ v,
}
LEFT_ALONE = {
    "a mild fill": of_scores(lambda s, m: s.masked_fill(~KEYS, -3.0)),
    "capped": of_scores(lambda s, m: s.tanh()),
    "over queries": lambda m, q, k, v: (q @ k.mT).softmax(-2) @ v,
    "empty rows, averaged": of_scores(lambda s, m: s.masked_fill(~(KEYS & QUERIES), -1e9)),
    "empty rows, NaN": of_scores(lambda s, m: s.masked_fill(~(KEYS & QUERIES), -math.inf)),
    "empty rows, added": of_scores(lambda s, m: s + ~(KEYS & QUERIES) * torch.finfo().min),
    "weights kept": keeping_weights,
}


def step(model):
    output = model(X)
    return output.square().mean(), [output, getattr(model, "weights", None)]


@pytest.mark.parametrize("attend", RECOGNISED.values(), ids=RECOGNISED)
def test_it_is_fused_with_the_same_results(attend):
    assert assert_same_training(Written(attend), FUSED, step) == {
        "attention": "attention runs fused"
    }


@pytest.mark.parametrize("attend", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_the_kernel_would_change_runs_as_written(attend):
    assert assert_same_training(Written(attend), FUSED, step)["attention"].startswith(NO_EFFECT)


@pytest.mark.parametrize("attend", RECOGNISED.values(), ids=RECOGNISED)
@pytest.mark.parametrize("read", [REAL, REAL.flip(1), torch.eye(4, 16).roll(3, 1).bool()])
def test_with_packing_for_any_tokens_that_are_read(attend, read):
    assert_same_training(Reading(Written(attend), read), {"padding": "pack"}, lambda model: model())


class Reading(nn.Module):
    def __init__(self, model, read):
        super().__init__()
        self.model, self.read = model, read

    def forward(self):
        output = self.model(X)
        return F.cross_entropy(output.mT, self.read.long() - 1, ignore_index=-1), output


def kernel_calls(run):
    with torch.profiler.profile() as profile:
        run()
    return [
        event.name for event in profile.events() if "flash" in event.name or "bmm" in event.name
    ]


def test_each_head_of_its_own_reaches_the_fused_kernel_as_causal(monkeypatch):
    asked, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: asked.append(k) or attend(*a, **k)
    )
    model, ids = tuned(SmallGpt(), FUSED), padded()["input_ids"]
    assert set(kernel_calls(lambda: model(ids))) == {
        "aten::_scaled_dot_product_flash_attention_for_cpu"
    }
    assert asked and all(each["is_causal"] and each["attn_mask"] is None for each in asked)
    assert_same_training(SmallGpt(), FUSED, lambda model: ((y := model(ids)).square().mean(), y))


def test_second_derivatives():
    def step(model):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean(), slope

    assert_same_training(Written(RECOGNISED["causal"]), FUSED, step)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_and_the_weights_that_it_returns(need_weights):
    model = nn.MultiheadAttention(8, 2, batch_first=True)

    def step(model):
        output = model(X, X, X, key_padding_mask=~REAL, need_weights=need_weights)
        return output[0].square().mean(), output

    assert_same_training(model, FUSED, step)


def test_weights_that_are_kept_are_those_that_dropout_left():
    def attend(self, q, k, v):
        self.weights, self.values = F.dropout((q @ k.mT).softmax(-1), 0.5), v
        self.result = self.weights @ v
        return self.result

    (model := tuned(Written(attend), FUSED))(X)
    assert_close(model.result, model.weights @ model.values)


def test_causal_dropout_in_blocks_hides_the_future_and_keeps_the_mean(monkeypatch):
    monkeypatch.setattr(kernels, "_CAUSAL_BLOCK", 5)
    model, ids = SmallGpt(dropout=0.3), padded()["input_ids"][1:2].repeat(600, 1)
    ours, changed = tuned(copy.deepcopy(model), FUSED), ids.index_fill(1, torch.tensor(8), 1)

    def output(model, ids):
        torch.manual_seed(0)
        return model(ids).detach()

    found, expected = output(ours, ids), output(model, ids)
    assert torch.equal(found[:, :8], output(ours, changed)[:, :8])
    assert_close(found.mean(0), expected.mean(0), atol=0.05, rtol=0)
    assert found.std(0).mean().item() == pytest.approx(expected.std(0).mean().item(), rel=0.05)
