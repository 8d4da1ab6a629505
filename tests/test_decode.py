"""`decode=replayed`, `beams=shared` and `encoder=once` against plain `generate`."""

import gc
import itertools
import pickle
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from tiny_generators import generator, prompts, under
from torch import nn
from torch.nn import functional as F

from hotlap.generation import facts, hooks, ranking
from hotlap.generation.processors import cheaper
from hotlap.generation.replay import growing, products
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT
from hotlap.knobs.situation import Situation

transformers = pytest.importorskip("transformers")

ALL = "decode=replayed,beams=shared,encoder=once"
DECODERS = ["gpt2", "bloom", "llama", "gemma2"]
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
SUMMARIES = {"num_beams": 3, "min_length": 5, "no_repeat_ngram_size": 2, "length_penalty": 2.0}


@pytest.fixture(autouse=True)
def as_for_large_models(monkeypatch):
    monkeypatch.setattr(growing, "_LEAST_VALUES", 0)
    monkeypatch.setattr(growing, "_SPARE_TOKENS", 3)
    monkeypatch.setattr(ranking, "_BLOCK", 4)
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 0)


def tensors_of(result):
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, dict):
        return tensors_of([*result.values()])
    return [tensor for each in result or () for tensor in tensors_of(each)]


def assert_same(model, tuned, seed=0, lengths=(5, 9, 3), **options):
    given = prompts(model, seed, lengths) | {"max_new_tokens": 8, "min_new_tokens": 6} | options
    results = []
    for each in (model, tuned):
        torch.manual_seed(seed)
        results.append(each.generate(**given))
    expected, ours = map(tensors_of, results)
    torch.testing.assert_close(ours, expected, rtol=2e-3, atol=2e-3)
    assert all(type(each) is torch.Tensor and not each.is_inference() for each in ours)
    return results[1]


def tally_of(settings):
    return next(knob for knob in settings.knobs if knob.name == "decode")._tally


@pytest.mark.parametrize("kind", [*DECODERS, "t5", "bart", "whisper"])
def test_tokens_scores_and_caches_are_the_same(kind):
    tuned, settings = under(ALL, model := generator(kind))
    for options in ({}, SUMMARIES | {"num_return_sequences": 2}):
        assert_same(model, tuned, **EVERYTHING, **options)
        before = vars(tally_of(settings)).copy()
        assert_same(model, tuned, 1, (18, 4), **EVERYTHING, **options)
        assert tally_of(settings).replayed >= before["replayed"] + 3, settings.read_back()
    assert "otherwise" not in settings.read_back()["decode"]
    assert not settings.read_back()["beams"].startswith(NO_EFFECT)


@pytest.mark.parametrize(
    ("kind", "attention", "beams"), [("llama", "eager", 1), ("t5", "sdpa", 1), ("t5", "eager", 2)]
)
def test_sampling_draws_the_same_tokens(kind, attention, beams):
    (model := generator(kind)).set_attn_implementation(attention)
    tuned, settings = under(ALL, model)
    for seed, lengths in enumerate([(6,), (5, 9), (7, 7)]):
        assert_same(
            model, tuned, seed, lengths, do_sample=True, num_return_sequences=2, num_beams=beams
        )
    assert tally_of(settings).replayed >= 6
    assert settings.read_back()["beams"].startswith("3 decodings")


def test_one_trace_serves_every_length_until_the_code_changes(monkeypatch):
    tuned, settings = under(ALL, model := generator("t5"))
    assert_same(model, tuned, lengths=(4,))
    before = vars(tally_of(settings)).copy()
    assert_same(model, tuned, lengths=(11,), min_new_tokens=30, max_new_tokens=30)
    assert tally_of(settings).lessons == before["lessons"]
    assert tally_of(settings).replayed == before["replayed"] + 29
    monkeypatch.setattr(type(model.decoder.final_layer_norm), "forward", lambda _, x: x.tanh())
    assert_same(model, tuned, lengths=(4,), **EVERYTHING)


def counting_rows(monkeypatch, kind):
    rows, plain = [], kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: rows.append(len(x)) or plain(self, x))
    return rows


def test_a_prompt_is_computed_once_for_its_beams(monkeypatch):
    tuned, _ = under("beams=shared", model := generator("llama"))
    rows = counting_rows(monkeypatch, nn.Embedding)
    tuned.generate(**prompts(model), num_beams=4, max_new_tokens=2)
    assert rows == [3, 12]


def test_whisper_encodes_its_audio_once(monkeypatch):
    tuned, settings = under("encoder=once", model := generator("whisper"))
    rows = counting_rows(monkeypatch, nn.Conv1d)
    for seed in range(2):
        rows.clear()
        assert_same(model, tuned, seed, attention_mask=torch.ones(3, 40) if seed else None)
        assert len(rows) == 4 + 2
    assert settings.read_back()["encoder"].startswith("2 runs")


def test_the_share_of_encoding_again_is_measured(monkeypatch):
    hooks.install()
    model, found, now = generator("whisper"), [], [0.0]
    monkeypatch.setattr(facts, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    # Only the encoder takes any time, so its second run is half of all.
    model.get_encoder().conv1.register_forward_hook(lambda *_: now.__setitem__(0, now[0] + 1))
    with facts.noting(found):
        model.generate(**prompts(model), max_new_tokens=2)
    assert found[-1].encodes_again == 0.5


def test_each_stretch_of_long_audio_is_encoded():
    tuned, _ = under(ALL, model := generator("whisper"))
    audio = {"input_features": torch.randn(1, 8, 110), "return_timestamps": True}
    assert_same(model, tuned, **audio)


class Acting(nn.Module):
    """A layer of the job's own."""

    def __init__(self, inner, act):
        super().__init__()
        self.inner, self.act, self.scale, self.seen = inner, act, 1.0, []
        self.register_buffer("total", torch.zeros(20000))

    def forward(self, x, *args, **kwargs):
        return self.act(self, self.inner(x, *args, **kwargs), kwargs)


def acting(act):
    model = generator("llama")
    model.model.layers[1] = Acting(model.model.layers[1], act).eval()
    return model


def length(kwargs):
    return (kwargs.get("cache") or kwargs["past_key_values"]).get_seq_length()


@pytest.mark.parametrize(
    "act",
    [
        lambda _, x, given: -x if length(given) > 16 else x,
        lambda _, x, given: x * min(length(given), 17) + 1,
        lambda _, x, given: x + (length(given) // 17) * (20 - length(given)),
        lambda _, x, given: -x if given["position_ids"].max() > 16 else x,
    ],
)
def test_a_path_that_begins_late_is_followed(act):
    tuned, settings = under(ALL, model := acting(act))
    assert_same(model, tuned, **EVERYTHING, min_new_tokens=16, max_new_tokens=16)
    assert tally_of(settings).replayed >= 8


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda it, x, _: it.seen.append(1) or x + len(it.seen), "keeps changing in Python"),
        (lambda it, x, _: x + it.total.add_(1)[0], "writes into"),
        (lambda _, x, __: x + torch.rand(16), "random numbers"),
        (lambda _, x, __: print("step") or x, "prints"),
        (lambda _, x, given: x + [*range(length(given))][-1], "keeps changing"),
        (lambda _, x, given: x + float(x.sum()) % 1e-9, "keeps changing"),
        (lambda _, x, given: x + (type(length(given)) is int), "differs from the model's own"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_as_written(act, reason):
    tuned, settings = under("decode=replayed", model := acting(act))
    assert_same(model, tuned, **EVERYTHING, min_new_tokens=12, max_new_tokens=12)
    assert settings.read_back()["decode"].startswith(NO_EFFECT)
    assert reason in settings.read_back()["decode"]


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_masked_logits_do_not_hide_a_wrong_replay(mask, is_wrong):
    class Masking(type(generator("llama"))):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            output = super().forward(input_ids, attention_mask=attention_mask, **kwargs)
            # A traced size is no int, so only the model's own step adds this.
            shift = is_wrong and type(input_ids.shape[1]) is int
            output.logits = output.logits + shift
            output.logits[..., 5] = mask
            return output

    (model := generator("llama")).__class__ = Masking
    tuned, settings = under("decode=replayed", model)
    assert_same(model, tuned, **EVERYTHING, min_new_tokens=12, max_new_tokens=12)
    assert bool(tally_of(settings).replayed) != is_wrong, settings.read_back()
    assert ("differs from the model's own" in settings.read_back()["decode"]) == is_wrong


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: setattr(model.lm_head, "weight", nn.Parameter(-model.lm_head.weight)),
        lambda model: setattr(model.model.layers[1], "scale", -2.0),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh().eval()),
        lambda model: model.model.norm.register_forward_hook(lambda _, __, y: -y),
        lambda model: model.register_forward_hook(lambda _, __, y: y.logits.neg_() is y or None),
        lambda model: model.double(),
    ],
)
@pytest.mark.parametrize("is_midway", [False, True])
def test_it_follows_changes_to_the_model(change, is_midway):
    tuned, settings = under(ALL, model := acting(lambda it, x, _: x * it.scale))
    assert_same(model, tuned)
    assert tally_of(settings).replayed
    results = []
    for each in (model, tuned):

        def changing(ids, scores, each=each):
            if ids.shape[1] == 12:
                change(each)
            return scores

        options = {"logits_processor": [changing]} if is_midway else (change(each), {})[1]
        given = prompts(model) | {"min_new_tokens": 10, "max_new_tokens": 10} | EVERYTHING
        results.append(each.generate(**given, **options).logits)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "cache"),
        ({"cache_implementation": "static"}, "cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "hidden states"),
    ],
)
def test_options_that_it_leaves_alone(options, reason):
    tuned, settings = under("decode=replayed,beams=shared", model := generator("llama"))
    assert_same(model, tuned, num_beams=2, **options)
    assert all(NO_EFFECT in each and reason in each for each in settings.read_back().values())


def test_a_returned_cache_can_be_continued_twice():
    tuned, _ = under(ALL, model := generator("llama"))
    texts = []
    for each in (model, tuned):
        first = each.generate(
            **prompts(model, lengths=(6,)), min_new_tokens=9, max_new_tokens=9, **EVERYTHING
        )
        name = "cache" if "cache" in first else "past_key_values"
        for token in (5, 6):
            cache = {name: pickle.loads(pickle.dumps(first[name]))}
            longer = F.pad(first.sequences, (0, 1), value=token)
            texts.append(
                each.generate(longer, **cache, min_new_tokens=8, max_new_tokens=8).tolist()
            )
    assert texts[:2] == texts[2:]


def test_it_calls_layers_that_another_knob_has_taken_over():
    model = generator("llama")
    small, _ = under("weight_type=bf16", model)
    tuned, settings = under("weight_type=bf16,decode=replayed", model)
    for seed in range(2):
        assert_same(small, tuned, seed, **EVERYTHING)
    assert (tally_of(settings).lessons, tally_of(settings).replayed) == (2, 10)


def test_another_thread_may_generate_in_the_middle_of_a_decoding():
    tuned, _ = under(ALL, model := generator("t5"))
    assert_same(model, tuned, **SUMMARIES)
    others, given = [], prompts(model, 3, (4, 6)) | {"num_beams": 2, "max_new_tokens": 6}

    def interrupting(ids, scores):
        if ids.shape[1] == 3:
            thread = threading.Thread(target=lambda: others.append(tuned.generate(**given)))
            thread.start()
            thread.join()
        return scores

    assert_same(model, tuned, **SUMMARIES, logits_processor=[interrupting])
    assert [each.tolist() for each in others] == [model.generate(**given).tolist()] * 2


def test_the_model_stays_as_it_was_and_is_freed():
    tuned, settings = under(ALL, model := generator("t5"))
    attributes = [set(vars(part)) for part in tuned.modules()]
    assert_same(model, tuned, **SUMMARIES)
    assert [set(vars(part)) for part in tuned.modules()] == attributes
    assert tally_of(settings).replayed
    alive = weakref.ref(tuned)
    del tuned
    gc.collect()
    assert alive() is None


def test_cheaper_processors_give_the_same_scores():
    plain = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensLogitsProcessor([3, 99, -1]),
            transformers.SuppressTokensAtBeginLogitsProcessor([4], begin_index=2),
            transformers.MinLengthLogitsProcessor(3, [5, 6]),
            transformers.MinNewTokensLengthLogitsProcessor(2, 2, 7),
        ]
    )
    assert not set(cheaper(plain)) & set(plain)
    for count in range(1, 6):
        given = torch.ones(2, count, dtype=torch.long), torch.randn(2, 10)
        assert cheaper(plain)(*given).equal(plain(*given))


@pytest.mark.parametrize("length", [7, 1000, 1003])
def test_the_best_scores_are_those_of_topk(length):
    smooth = torch.randn(3, length)
    last, lone = smooth.index_fill(1, torch.tensor(length - 1), 9), smooth.log().nan_to_num(-1e9)
    for scores in (smooth, smooth.sort().values, smooth.round(), last, lone):
        ours = torch.topk(ranking.as_scores(None, scores) + 1, k=6)
        assert [type(each) for each in ours] == [torch.Tensor] * 2
        assert all(map(torch.equal, ours, torch.topk(scores + 1, k=6)))


@pytest.mark.parametrize("fastest", range(3))
def test_the_fastest_product_is_chosen_and_each_is_right(fastest):
    seconds = itertools.cycle([1 + (way != fastest) for way in range(3)])
    clock = itertools.chain.from_iterable((0, each) for each in seconds)
    found = products.Products(clock.__next__)
    given = torch.randn(4, 1, 24), torch.randn(37, 24), torch.randn(37)
    for _ in range(20):
        torch.testing.assert_close(found.linear(*given), F.linear(*given))
    assert [*found.chosen.values()] == [products._WAYS[fastest]]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("llama", {}, {"decode"}),
        ("t5", {"num_beams": 2}, {"decode", "beams"}),
        ("whisper", {}, {"decode", "encoder"}),
        ("whisper", {"language": "en"}, {"decode"}),
    ],
)
def test_opportunities(kind, options, expected):
    hooks.install()
    model, found = generator(kind), []
    with facts.noting(found):
        model.generate(**prompts(model), min_new_tokens=3, max_new_tokens=3, **options)
    situation = Situation.of_machine("infer", torch.device("cpu"))
    situation = type(situation)(**vars(situation) | {"generating": found[0]})
    knobs = {name: registry.all_knobs()[name] for name in ("decode", "beams", "encoder")}
    assert {name for name, knob in knobs.items() if knob.opportunities(situation)} == expected
