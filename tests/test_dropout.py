"""The dropout knob: its masks by their statistics, and its attention against PyTorch's."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hotlap
from hotlap.errors import Rejected
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.layers import cheap_dropout
from hotlap.knobs.layers.dropout import Dropout
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.situation import Situation

QUERIES, KEYS = 40, 32


def tuned(forward, **context):
    knob = Dropout("cheap", Context("train", torch.device("cpu"), None, **context))
    knob.on_process()
    model = forward if isinstance(forward, nn.Module) else nn.Identity()
    return knob.around_forward(forward, model), knob


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.9])
@pytest.mark.parametrize("inplace", [False, True])
def test_values_are_dropped_at_the_rate_and_scaled(p, inplace):
    ours, knob = tuned(nn.Dropout(p, inplace))
    x = torch.ones(301, 333, requires_grad=True)
    y = seeded(ours, hidden := x * 2)
    y.sum().backward()
    assert (y is hidden) == inplace and knob.read_back() == "16-bit draws in dropout"
    assert (y == 0).double().mean() == pytest.approx(p, abs=5 * math.sqrt(p * (1 - p) / x.numel()))
    assert y.unique().tolist() == pytest.approx([0, 2 / (1 - p)], rel=1e-3)
    assert x.grad.equal(y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_seed_decides_and_layout_and_type_are_kept(dtype):
    ours, _ = tuned(F.dropout)
    x = torch.ones(4, 8, 20, 20, dtype=dtype).to(memory_format=torch.channels_last)
    first, second = seeded(ours, x), ours(x)
    assert first.equal(seeded(ours, x)) and not first.equal(second)
    assert (first.dtype, first.stride()) == (dtype, x.stride())
    assert ours(torch.ones(1, dtype=dtype).expand(9000)).unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("function", "context"),
    [
        (lambda x: F.dropout(x, training=False), {}),
        (lambda x: F.dropout(x, 1e-4), {}),
        (lambda x: F.dropout(x, 1.0), {}),
        (lambda x: F.dropout(x[0]), {}),
        (torch.func.grad(lambda x: F.dropout(x).sum()), {}),
        (lambda x: F.scaled_dot_product_attention(x, x, x), {}),
        (F.dropout, {"backend": "compile"}),
        (F.dropout, {"matching_draws": True}),
    ],
    ids=["eval", "rare", "all", "small", "func", "no dropout", "compile", "checking"],
)
def test_what_it_leaves_alone(function, context):
    (ours, knob), x = tuned(function, **context), torch.ones(100, 100)
    assert seeded(ours, x).equal(seeded(function, x))
    assert knob.read_back().startswith(NO_EFFECT) or "matching_draws" in context


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_checkpoint_gets_the_same_mask_twice(reentrant, is_outside):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    ours = checkpointed(tuned(F.dropout)[0]) if is_outside else tuned(checkpointed(F.dropout))[0]
    x = torch.ones(100, 100, requires_grad=True)
    (y := ours(x)).sum().backward()
    assert x.grad.equal(y)


def attention_cases():
    seen = torch.rand(2, 1, QUERIES, KEYS, generator=torch.Generator().manual_seed(0)) > 0.3
    seen[0, 0, 3] = False
    added = torch.linspace(-2, 2, KEYS).double().masked_fill(~seen, -math.inf)
    return {
        "plain": {},
        "bool": {"attn_mask": seen},
        "float": {"attn_mask": added.requires_grad_()},
        "causal": {"is_causal": True, "scale": 0.7},
        "grouped": {"enable_gqa": True},
    }


@pytest.mark.parametrize("case", attention_cases())
def test_attention_is_pytorchs_with_the_mask_on_its_weights(case):
    options = attention_cases()[case]
    heads = 2 if case == "grouped" else 4
    shapes = (2, 4, QUERIES, 5), (2, heads, KEYS, 5), (2, heads, KEYS, 3)
    q, k, v = tensors = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    tensors += [options["attn_mask"]] if case == "float" else []
    ours, knob = tuned(F.scaled_dot_product_attention)
    identity = torch.eye(KEYS).double().expand(2, heads, -1, -1)  # which shows the weights
    mask = seeded(cheap_dropout.draw_mask, q.new_ones(2, 4, QUERIES, KEYS), 0.25)
    weights = F.scaled_dot_product_attention(q, k, identity, **options)
    expected = weights * mask @ v.repeat_interleave(4 // heads, 1)

    def derivatives(y):
        first = torch.autograd.grad(y.square().sum(), tensors, create_graph=True)
        return y, first, torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    found = seeded(ours, q, k, v, dropout_p=0.25, **options)
    torch.testing.assert_close(derivatives(found), derivatives(expected))
    assert knob.read_back() == "16-bit draws in attention"


def test_attention_under_autocast_and_with_arguments_that_pytorch_refuses():
    (ours, _), x = tuned(F.scaled_dot_product_attention), torch.randn(2, 3, QUERIES, 4)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = seeded(ours, x, x, x, None, 0.1)
    assert rounded.dtype == torch.bfloat16
    torch.testing.assert_close(rounded.float(), seeded(ours, x, x, x, None, 0.1), atol=0.1, rtol=0)
    with pytest.raises(RuntimeError, match="attn_mask"):
        ours(x, x, x, torch.ones(QUERIES, QUERIES, dtype=torch.int64), 0.1)


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="an older PyTorch")
@pytest.mark.parametrize(("need_weights", "place"), [(False, "attention"), (True, "dropout")])
def test_it_reaches_into_multihead_attention(monkeypatch, need_weights, place):
    monkeypatch.setattr(cheap_dropout, "draw_mask", lambda like, p: torch.ones_like(like))
    layer, x = nn.MultiheadAttention(8, 4, 0.1, batch_first=True), torch.randn(2, QUERIES, 8)
    ours, knob = tuned(layer)
    found = ours(x, x, x, need_weights=need_weights)
    torch.testing.assert_close(found, layer.eval()(x, x, x, need_weights=need_weights))
    assert knob.read_back() == f"16-bit draws in {place}"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda draw, like, p: draw(like, p + 0.01), "wrong share"),
        (lambda draw, like, p: draw(like, p).sign(), "mean"),
        (lambda draw, like, p: seeded(draw, like, p), "call before"),
        (lambda draw, like, p: draw(like[::2], p).repeat_interleave(2), "1 apart"),
        (lambda draw, like, p: draw(like[::4], p).repeat(4), "65536 apart"),
    ],
)
def test_the_check_passes_the_real_draw_and_rejects_faulty_ones(monkeypatch, fault, message):
    (_, knob), draw = tuned(F.dropout, matching_draws=True), cheap_dropout.draw_mask
    state = torch.get_rng_state()
    assert knob.check() and torch.get_rng_state().equal(state)
    monkeypatch.setattr(cheap_dropout, "draw_mask", lambda like, p: fault(draw, like, p))
    with pytest.raises(Rejected, match=message):
        knob.check()


def test_the_mode_entered_later_and_the_plain_lines_draw_the_same_masks(monkeypatch):
    x = torch.ones(100, 100)
    expected = seeded(tuned(F.dropout)[0], x)
    (mode,) = tuned(torch.overrides._get_current_function_mode_stack)[0]()
    with mode:
        assert seeded(F.dropout, x).equal(expected)
    for name in ("dropout", "scaled_dot_product_attention"):  # to have them back afterwards
        monkeypatch.setattr(F, name, getattr(F, name))
    exec(plain_code({"dropout": "cheap"}, Situation(mode="train")), {"loader": []})
    assert seeded(nn.Dropout(), x).equal(expected)


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_tune_tries_it_only_where_masks_are_drawn(p):
    batches = [(torch.randn(256, 2), torch.arange(256))]
    model = nn.Sequential(nn.Linear(2, 256), nn.Dropout(p))
    runner = hotlap.apply("", hotlap.Workload(model, batches))._runner
    recording = tiny.recording_of(runner)
    seconds = dict.fromkeys(recording.operators.seconds, 1.0)
    recording = replace(recording, operators=replace(recording.operators, seconds=seconds))
    assert bool(Dropout.opportunities(replace(runner.situation, recording=recording))) == bool(p)
