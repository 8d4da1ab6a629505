"""The kernel for a few rows, screened logits, and `matvec=lean` against plain `generate`."""

import pytest
import torch
from tiny_generators import generator, prompts, under

from hotlap.generation import screening
from hotlap.generation.screening import Screen
from hotlap.knobs.base import NO_EFFECT
from hotlap.nn import matvec
from hotlap.nn.matvec import Matrix
from hotlap.pytorch.calls import SLOT

transformers = pytest.importorskip("transformers")

LEAN = "matvec=lean"


@pytest.fixture(autouse=True)
def small_vocabularies_count(monkeypatch):
    monkeypatch.setattr(screening, "_MOST_WANTED", 0.5)
    monkeypatch.setattr(screening, "_MOST_CANDIDATES", 1)


def assert_same(model, tuned, lengths=(5, 9, 3), **options):
    for seed in range(2):
        found = []
        for each in (model, tuned):
            torch.manual_seed(seed)
            found.append(
                each.generate(**prompts(model, seed, lengths), max_new_tokens=8, **options)
            )
        assert torch.equal(*(getattr(each, "sequences", each) for each in found))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_the_kernel_against_float64(dtype):
    for columns, inner in [(1, 1), (2, 64), (5, 63), (37, 200), (130, 128)]:
        weight = (torch.randn(columns + 1, inner) * 40).clamp(-128, 127).to(dtype)[1:]
        bias, scales = torch.randn(2, columns)
        for rows in (0, 1, 2, 3, 4, 5, 11, 16):
            x = torch.randn(inner, rows).T[None]
            expected = x.double() @ weight.double().T
            torch.testing.assert_close(Matrix(weight)(x).double(), expected, atol=2e-3, rtol=0)
            found = Matrix(weight, bias, scales)(x).double()
            torch.testing.assert_close(found, expected * scales + bias, atol=1e-2, rtol=0)
    with pytest.raises(ValueError, match="rows of 128"):
        Matrix(weight)(torch.ones(2, 64))


@pytest.mark.parametrize("wanted", [1, 10])
def test_the_best_logits_are_exact_where_int8_alone_would_choose_others(wanted):
    weight = torch.randn(2000, 70)
    weight[:100] = weight[0] + 0.003 * torch.randn(100, 70)
    bias, hidden = 0.001 * torch.randn(2000), weight[0] + torch.randn(8, 70)
    expected = (hidden.double() @ weight.double().T + bias).topk(wanted)
    scales = weight.abs().amax(1, keepdim=True) / 127
    rounded = (hidden @ ((weight / scales).round() * scales).T + bias).topk(wanted)
    assert not torch.equal(rounded.indices, expected.indices)
    screen = Screen(weight, bias, hidden[0])
    for row, values in zip(hidden, expected.values, strict=True):
        found = screen.logits(row[None], wanted)[0].topk(wanted)
        torch.testing.assert_close(found.values.double(), values, atol=1e-4, rtol=0)
    assert screen.logits(hidden * torch.nan, wanted) is None


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "t5", "bart", "whisper"])
def test_the_same_tokens(kind):
    model = generator(kind)
    tuned, settings = under(LEAN, model)
    assert_same(model, tuned)
    assert "hotlap's kernel" in (effect := settings.read_back()["matvec"])
    assert "int8" in effect and "16 bits" not in effect
    assert not any(SLOT in vars(part) for part in list(tuned.modules())[1:])


@pytest.mark.parametrize(
    ("options", "is_screened"),
    [
        ({"do_sample": True, "top_k": 5, "temperature": 2.0, "top_p": 0.9}, True),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4}, True),
        ({"repetition_penalty": 0.5}, False),
        ({"do_sample": True, "top_k": 0}, False),
        ({"num_beams": 2}, False),
        ({"output_scores": True, "return_dict_in_generate": True}, False),
        ({"logits_processor": [lambda ids, scores: -scores]}, False),
    ],
)
def test_logits_are_screened_only_where_the_low_ones_cannot_matter(options, is_screened):
    model = generator("llama")
    tuned, settings = under(LEAN, model)
    assert_same(model, tuned, **options)
    assert ("int8" in settings.read_back()["matvec"]) == is_screened


def test_a_bias_after_the_output_layer_prevents_screening():
    model = generator("bart")
    model.final_logits_bias.normal_(0, 10)
    tuned, settings = under(LEAN, model)
    assert_same(model, tuned)
    assert "int8" not in settings.read_back()["matvec"]


def test_a_bf16_checkpoint_is_read_in_16_bits_until_its_weights_change():
    model = generator("gpt2").bfloat16().float()
    tuned, settings = under(LEAN, model)
    assert_same(model, tuned)
    assert "8 of them had weights that fit in 16 bits" in settings.read_back()["matvec"]
    for each in (model, tuned):
        each.transformer.h[0].mlp.c_fc.weight.data.mul_(-1.001)
        each.lm_head.weight.data[10:40] *= 3
    assert_same(model, tuned)


def test_a_model_in_bf16():
    model = generator("llama").bfloat16()
    tuned, settings = under(LEAN, model)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (m.generate(**prompts(m, 0, (4,)), **options).logits for m in (tuned, model))
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0)
    assert "15 layers" in settings.read_back()["matvec"]


def test_without_a_compiler_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(matvec, "kernel", matvec.kernel.__wrapped__)
    unbuilt = matvec.why_no_kernel.__wrapped__
    monkeypatch.setattr("hotlap.knobs.generation.matvec.why_no_kernel", unbuilt)
    model = generator("gpt2")
    tuned, settings = under(LEAN, model)
    assert_same(model, tuned)
    assert settings.read_back()["matvec"].startswith(f"{NO_EFFECT}its kernel can't be built")
