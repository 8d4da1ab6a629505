"""`generate=ctranslate2` against plain `generate`."""

import gc
import importlib.util
import pickle
import weakref

import pytest
import torch
from tiny_generators import END, generator, prompts, under

from hotlap.generation.ctranslate import converting
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT
from hotlap.knobs.situation import Situation

transformers = pytest.importorskip("transformers")
pytest.importorskip("ctranslate2")

ENGINE = "generate=ctranslate2"
BEAMS = {"num_beams": 3, "early_stopping": True}


def same_tokens(model, tuned, seeds=range(6), lengths=(5, 9, 3), **options):
    """The lengths of the texts, which must be those of the plain model."""
    options, found = {"max_new_tokens": 12} | options, []
    for seed in seeds:
        given = prompts(model, seed, lengths) | options
        expected = model.generate(**given)
        assert torch.equal(tuned.generate(**given), expected), seed
        found += [row.index(END) if END in row else len(row) for row in expected[:, 1:].tolist()]
    return found


def was_served(settings):
    effect = settings.read_back()["generate"]
    return not effect.startswith(NO_EFFECT) and "PyTorch" not in effect


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "gpt_neox", "t5", "bart", "whisper"])
def test_the_engine_gives_the_same_tokens(kind):
    model = generator(kind)
    tuned, settings = under(ENGINE, model)
    same_tokens(model, tuned)
    same_tokens(model, tuned, lengths=(1,))
    same_tokens(model, tuned, max_new_tokens=1)
    assert was_served(settings), settings.read_back()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"min_new_tokens": 7, "lengths": (4, 4)}),
        ("gpt2", {"max_new_tokens": None, "max_length": 14, "eos_token_id": [2, 5, 9, 30]}),
        ("gpt2", {"suppress_tokens": list(range(10, 70))}),
        ("gpt2", BEAMS | {"lengths": (6,), "eos_token_id": 40}),
        ("gpt2", BEAMS | {"num_return_sequences": 2, "length_penalty": 2.0, "lengths": (4, 4)}),
        ("t5", {"min_length": 6, "no_repeat_ngram_size": 2}),
        ("t5", BEAMS),
        ("t5", BEAMS | {"num_return_sequences": 3, "length_penalty": 0.6}),
        ("t5", {"decoder_input_ids": torch.tensor([[0, 8, 9]] * 3), "min_new_tokens": 3}),
        ("bart", {"forced_bos_token_id": 1, "min_length": 5}),
        ("whisper", {"language": "de", "task": "transcribe"}),
    ],
)
def test_options_that_the_engine_honours(kind, options):
    model = generator(kind)
    tuned, settings = under(ENGINE, model)
    same_tokens(model, tuned, seeds=range(12), **options)
    assert was_served(settings), settings.read_back()


def test_some_texts_end_early_and_some_do_not():
    for kind in ("gpt2", "t5"):
        model = generator(kind)
        assert len(set(same_tokens(model, model, seeds=range(12), lengths=(4, 4)))) > 2


class Shy(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt2", {"repetition_penalty": 1.5}, "RepetitionPenalty"),
        ("gpt2", {"no_repeat_ngram_size": 2}, "NoRepeatNGram"),
        ("gpt2", {"logits_processor": [Shy()]}, "your Shy"),
        ("gpt2", {"position_ids": torch.arange(3, 12).expand(3, 9)}, "position_ids"),
        ("gpt2", {"token_type_ids": torch.ones(3, 9).long()}, "token_type_ids"),
        ("gpt2", {"min_new_tokens": 4}, "several lengths"),
        ("gpt2", BEAMS, "several lengths"),
        ("gpt2", {"prompt_lookup_num_tokens": 2, "lengths": (6,)}, "assisted"),
        ("gemma2", {}, "so many tokens"),
        ("t5", {"num_beams": 3}, "early_stopping"),
        ("t5", BEAMS | {"min_length": 5}, "banned"),
        ("t5", {"bad_words_ids": [[5, 6]]}, "NoBadWords"),
        ("whisper", {"num_beams": 2}, "banned"),
        ("mixtral", {}, "no converter"),
    ],
)
def test_what_it_cannot_honour_runs_in_pytorch(kind, options, reason):
    model = generator(kind)
    model.config.output_router_logits = False
    tuned, settings = under(ENGINE, model)
    same_tokens(model, tuned, seeds=range(2), **options)
    effect = settings.read_back()["generate"]
    assert effect.startswith(NO_EFFECT) and reason in effect


def test_scores_come_from_pytorch():
    model = generator("t5")
    tuned, _ = under(ENGINE, model)
    given = prompts(model) | {"return_dict_in_generate": True, "output_scores": True}
    ours, theirs = (each.generate(**given, max_new_tokens=3) for each in (tuned, model))
    torch.testing.assert_close(ours.scores, theirs.scores)


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class AtLength(transformers.StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **_):
        return torch.tensor([input_ids.shape[1] >= self.length])


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_streamers_and_stopping_criteria_see_each_token(kind):
    model = generator(kind)
    tuned, settings = under(ENGINE, model)
    for seed, length in enumerate((6, 8, 30, 30, 30)):
        ours, theirs = Collector(), Collector()
        given = prompts(model, seed, (4,)) | {"stopping_criteria": [AtLength(length)]}
        expected = model.generate(**given, max_new_tokens=9, streamer=theirs)
        assert torch.equal(tuned.generate(**given, max_new_tokens=9, streamer=ours), expected)
        assert ours.seen == theirs.seen
    with pytest.raises(TypeError):
        tuned.generate(**given | {"stopping_criteria": [AtLength(None)]}, max_new_tokens=9)
    assert was_served(settings)


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"top_k": 6, "temperature": 2.0}, {"top_p": 0.6, "temperature": 1.5}]
)
def test_sampling_keeps_its_distribution(options):
    model = generator("gpt2")
    tuned, settings = under("generate=ctranslate2-sampling", model)
    given = prompts(model, lengths=(4,)) | options | {"do_sample": True, "max_new_tokens": 1}
    (scores,) = model.generate(**given, return_dict_in_generate=True, output_scores=True).scores
    expected, count = scores[0].softmax(0), 4000
    drawn = tuned.generate(**given, num_return_sequences=count)[:, -1]
    shares = drawn.bincount(minlength=len(expected)) / count
    assert was_served(settings) and not shares[expected == 0].any()
    assert ((shares - expected).abs() <= 6 * (expected / count).sqrt() + 1e-3).all()


def test_the_exact_value_leaves_sampling_to_pytorch():
    model = generator("gpt2")
    tuned, _ = under(ENGINE, model)
    texts = []
    for each in (model, tuned):
        torch.manual_seed(3)
        texts.append(each.generate(**prompts(model), do_sample=True, max_new_tokens=8))
    assert torch.equal(*texts)


def test_it_follows_changes_to_the_model():
    model = generator("gpt2")
    tuned, settings = under(ENGINE, model)
    same_tokens(model, tuned, seeds=[0])
    for each in (model, tuned):
        each.transformer.h[0].mlp.c_fc.weight.data.neg_()
    same_tokens(model, tuned)
    assert was_served(settings)
    for each in (model, tuned):
        each.transformer.ln_f.register_forward_hook(lambda _, __, output: -output)
    same_tokens(model, tuned)
    assert "hooks" in settings.read_back()["generate"]


class Adapted(torch.nn.Module):
    """Like LoRA's layers, it shows the weights of the layer that it wraps."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias

    def forward(self, values):
        return self.layer(values) + values.flip(-1)


def test_an_adapter_is_not_lost():
    model = generator("llama")
    attention = model.model.layers[0].self_attn
    attention.o_proj = Adapted(attention.o_proj)
    tuned, settings = under(ENGINE, model)
    same_tokens(model, tuned)
    assert "o_proj runs other code" in settings.read_back()["generate"]


def test_a_configuration_that_the_converter_ignores_is_noticed():
    model = generator("gpt2")
    config = model.config
    config.scale_attn_by_inverse_layer_idx = True
    model = type(model)(config).eval()
    tuned, settings = under(ENGINE, model)
    same_tokens(model, tuned)
    assert "computes something else" in settings.read_back()["generate"]


def test_a_model_is_converted_once_and_stays_as_it_was(monkeypatch):
    model, written, write = generator("llama"), [], converting._write
    model.lm_head.weight.data[5] += 0.25  # which no other test has converted
    monkeypatch.setattr(converting, "_write", lambda *given: written.append(write(*given)))
    for process in range(2):
        model.generation_config._original_object_hash = process
        tuned, settings = under(f"{ENGINE},weight_type=int8", model)
        tuned.generate(**prompts(model), max_new_tokens=3)
        assert was_served(settings)
        torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert len(written) == 1
    same_tokens(model, pickle.loads(pickle.dumps(tuned)))
    alive = weakref.ref(tuned)
    del tuned
    gc.collect()
    assert alive() is None


def test_without_the_extra_it_is_unavailable(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    reason = registry.why_unavailable({"generate": "ctranslate2"}, Situation(mode="infer"))
    assert 'pip install ".[ctranslate2]"' in reason
