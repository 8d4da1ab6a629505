"""What a script may do after the calls that a trial has seen."""

import pytest
import torch
from tiny_generators import END, generator, under
from tiny_transformers import PAD
from torch import nn

pytest.importorskip("transformers")

SYSTEM = torch.arange(20, 32)[None]
OPTIONS = {"max_new_tokens": 10, "min_new_tokens": 10, "pad_token_id": PAD}


def asked(number):
    return torch.cat([SYSTEM, torch.tensor([[40 + number, 7, 50 + number]])], 1)


def assert_same_texts(model, tuned, numbers, **options):
    for number in numbers:
        ours, theirs = (m.generate(asked(number), **OPTIONS, **options) for m in (tuned, model))
        if options.get("output_logits"):
            torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
        else:
            assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("is_of_class", [False, True])
@pytest.mark.parametrize("recipe", ["prefix=cached", "matvec=lean", "generate=ctranslate2"])
def test_a_forward_that_is_replaced_later_runs(recipe, is_of_class, monkeypatch):
    if "ctranslate2" in recipe:
        pytest.importorskip("ctranslate2")
    tuned, _ = under(recipe, model := generator("llama"))
    assert_same_texts(model, tuned, range(3))
    plain = nn.Linear.forward
    if is_of_class:
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: plain(self, x).flip(-1))
    for each in () if is_of_class else (model, tuned):
        layer = each.model.layers[0].self_attn.v_proj
        layer.forward = lambda x, layer=layer: -30 * plain(layer, x)
    assert_same_texts(model, tuned, range(3, 6))


@pytest.mark.parametrize(
    ("recipe", "steered"), [("prefix=cached", slice(None)), ("drafts=lookup", slice(-1, None))]
)
def test_a_layer_of_the_jobs_own_may_begin_to_steer(recipe, steered):
    strength = 0.0

    class Steering(nn.Module):
        def forward(self, x):
            x[:, steered, ::2] += strength
            return x

    (model := generator("llama")).model.layers[0].mlp.act_fn = Steering().eval()
    tuned, _ = under(recipe, model)
    options = {"return_dict_in_generate": True, "output_logits": True}
    options["suppress_tokens"] = [0, 1, *range(5, 120)]
    assert_same_texts(model, tuned, range(3), **options)
    strength = 2.0
    assert_same_texts(model, tuned, range(3, 6), **options)


@torch.no_grad()
def test_a_call_that_turns_causal_attention_off_reuses_nothing():
    tuned, _ = under("prefix=cached", model := generator("llama"))
    for number, options in enumerate([{}] * 3 + [{"is_causal": False}, {}]):
        ours, theirs = (each(asked(number), **options).logits for each in (tuned, model))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "is_served"),
    [
        ([[9], [5, 6, 8, 4]], False),
        ([[9], [7]], True),
        ([[9, 3], [5, 6, END, 8, END, 4, 11], [7, 3, 9, END]], True),
        ([[END]], True),
    ],
)
def test_the_engine_continues_short_prompts_and_those_with_end_tokens(rows, is_served):
    pytest.importorskip("ctranslate2")
    tuned, settings = under("generate=ctranslate2", model := generator("llama"))
    ids = torch.tensor([[PAD] * (max(map(len, rows)) - len(row)) + row for row in rows])
    given = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "pad_token_id": PAD}
    first = model.generate(**given, max_new_tokens=3)[0, -3:].tolist()
    for options in (
        {},
        {"suppress_tokens": [8, 3]},
        {"eos_token_id": [END, 4, first[1]]},
        *({"eos_token_id": first[2], "min_new_tokens": fewest} for fewest in (2, 3)),
        {"num_beams": 2, "early_stopping": True},
    ):
        ours, theirs = (m.generate(**given, **options, max_new_tokens=6) for m in (tuned, model))
        assert ours.tolist() == theirs.tolist(), options
    assert settings.read_back()["generate"].startswith("CTranslate2 made") == is_served
