"""`prefix=cached` against the plain model."""

import pytest
import torch
from tiny_generators import generator, prompts, under
from tiny_transformers import PAD, hugging_face

from hotlap.knobs.base import NO_EFFECT

pytest.importorskip("transformers")

CACHED = "prefix=cached"
SYSTEM = torch.arange(20, 32)[None]


def asked(number):
    return torch.cat([SYSTEM, torch.tensor([[40 + number, 7, 50 + number]])], 1)


def same_text(model, tuned, ids, **options):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": PAD} | options
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected, found = (each.generate(ids, **options) for each in (model, tuned))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    return found.sequences


def reused(settings):
    effect = settings.read_back()["prefix"]
    return 0 if effect.startswith(NO_EFFECT) else int(effect.split()[0])


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {}), ("opt", {}), ("bloom", {}), ("llama", {"num_beams": 2})]
)
def test_a_system_prompt_is_computed_once_after_one_comparison(kind, options):
    model = generator(kind)
    tuned, settings = under(CACHED, model)
    for number in range(4):
        same_text(model, tuned, asked(number), **options)
    assert reused(settings) == 2 * 12 * options.get("num_beams", 1)


@pytest.mark.parametrize("recipe", [CACHED, f"{CACHED},drafts=lookup,matvec=lean"])
def test_a_chat_reuses_its_earlier_turns_and_answers(recipe):
    model = generator("llama")
    tuned, settings = under(recipe, model)
    text = SYSTEM
    for turn in range(3):
        before, text = text, torch.cat([text, torch.tensor([[60 + turn, 8]])], 1)
        text = same_text(model, tuned, text, suppress_tokens=[0, 1, *range(5, 120)])
    assert reused(settings) == before.shape[1] - 1


def test_a_repeated_prompt_gains_nothing():
    model = generator("gpt2")
    tuned, settings = under(CACHED, model)
    for _ in range(4):
        same_text(model, tuned, asked(0))
    assert not reused(settings)


def test_changed_weights_and_changed_masks_are_noticed():
    model = generator("llama")
    tuned, settings = under(CACHED, model)
    for number in range(3):
        same_text(model, tuned, asked(number))
    same_text(model, tuned, asked(3), attention_mask=(torch.arange(15) != 0).long()[None])
    same_text(model, tuned, asked(4))
    for each in (model, tuned):
        each.model.embed_tokens.weight.data[21] += 1
    same_text(model, tuned, asked(5))
    assert reused(settings) == 12


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@torch.no_grad()
def test_a_loop_without_a_cache_gets_every_output(kind, use_cache):
    model = generator(kind)
    tuned, settings = under(CACHED, model)
    given = prompts(model, lengths=(5, 7))
    ids, mask = given["input_ids"], given["attention_mask"]
    for _ in range(5):
        expected, found = (m(ids, attention_mask=mask, use_cache=use_cache) for m in (model, tuned))
        assert list(found) == list(expected)
        real = mask.bool()
        torch.testing.assert_close(found.logits[real], expected.logits[real], atol=1e-4, rtol=1e-4)
        ids = torch.cat([ids, found.logits[:, -1:].argmax(2)], 1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        found.logits.zero_()
        if use_cache:
            assert found.cache.get_seq_length() == expected.cache.get_seq_length()
            found.cache.layers[0].values.zero_()
    # A sliding window that is full has lost the first tokens.
    assert reused(settings) == (0 if kind == "gemma2" else 2 * (8 + 9 + 10))


@torch.no_grad()
@pytest.mark.parametrize("mask", [0.0, -1e9])
def test_a_model_that_is_not_causal_is_left_alone(mask):
    model = generator("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.lm_head.out_features))
    model.lm_head.bias[-1] = mask
    model.config.is_causal = False
    tuned, settings = under(CACHED, model)
    for number in range(4):
        torch.testing.assert_close(tuned(asked(number)).logits, model(asked(number)).logits)
    assert "other logits" in settings.read_back()["prefix"]


def test_gradients_labels_and_training_get_the_plain_call():
    model = hugging_face("gpt2", "causal", dropout=0.5).eval()
    tuned, settings = under(CACHED, model)
    for number in range(3):
        assert tuned(asked(number)).logits.requires_grad
    with torch.no_grad():
        for number in range(3):
            ids = asked(number)
            assert tuned(ids, labels=ids).loss == model(ids, labels=ids).loss
        tuned.train()
        assert len({float(tuned(asked(number)).logits[0, 0, 0]) for number in range(4)}) == 4
    assert not reused(settings)
