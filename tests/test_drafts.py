"""`drafts=lookup` against plain `generate`."""

import itertools
import re
import threading

import pytest
import torch
from tiny_generators import generator, prompts, under

from hotlap.generation.lookup import HitRates, Lookup
from hotlap.knobs.base import NO_EFFECT
from hotlap.pytorch.calls import SLOT

transformers = pytest.importorskip("transformers")

DRAFTS = "drafts=lookup"
# With few tokens to choose from, guesses are often right and often wrong.
FEW_TOKENS = {"suppress_tokens": [0, 1, *range(6, 120)], "max_new_tokens": 24, "min_new_tokens": 12}


@pytest.fixture(autouse=True)
def bold_guesses(monkeypatch):
    monkeypatch.setattr("hotlap.knobs.generation.drafts._COST_IN_TORCH_ON_CPU", 0.02)


def counts(settings):
    """Tokens, passes, right guesses and all guesses."""
    return [int(n) for n in re.findall(r"\d+", settings.read_back()["drafts"].replace(",", ""))]


def both(model, tuned, seed=0, lengths=(7,), **options):
    for each in (model, tuned):
        torch.manual_seed(seed)
        yield each.generate(**prompts(model, seed, lengths) | FEW_TOKENS | options)


def test_guesses_continue_the_longest_match_and_repeat_a_cycle():
    lookup = Lookup([1, 2, 3, 9, 2, 7, 1], HitRates())
    lookup.append(2)
    guessed = [token for token, _ in itertools.islice(lookup.guesses(), 8)]
    assert guessed == [3, 9, 2, 7, 1, 2, 3, 9]
    lookup.append(50)
    assert not list(lookup.guesses())


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom", "t5", "bart", "whisper"])
def test_the_same_tokens_and_logits_in_fewer_passes(kind):
    model = generator(kind)
    tuned, settings = under(DRAFTS, model)
    options = {"return_dict_in_generate": True, "output_logits": True}
    for seed, lengths in enumerate([(7,), (2,), (5, 9)]):
        expected, found = both(model, tuned, seed, lengths, **options)
        assert torch.equal(found.sequences, expected.sequences)
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-3)
    tokens, passes, right, guesses = counts(settings)
    assert passes < tokens and 0 < right <= guesses


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_cache_that_is_returned_has_no_drafts(kind):
    model = generator(kind)
    tuned, settings = under(DRAFTS, model)
    for stop in range(14, 28, 3):
        criteria = [lambda ids, _, stop=stop: torch.tensor([ids.shape[1] >= stop])]
        expected, found = both(
            model,
            tuned,
            min_new_tokens=24,
            stopping_criteria=criteria,
            return_dict_in_generate=True,
        )
        assert torch.equal(found.sequences, expected.sequences)
        for ours, theirs in zip(found.cache.layers, expected.cache.layers, strict=True):
            torch.testing.assert_close(ours.keys, theirs.keys, atol=1e-4, rtol=1e-4)
            assert ours.get_seq_length() == theirs.get_seq_length()
            assert not getattr(ours, "record_past", False)
    assert counts(settings)[2] < counts(settings)[3]


def test_sampling_stateful_processors_and_streamers_see_what_they_would():
    model, seen = generator("gpt2"), []

    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

        def __call__(self, ids, scores):
            self.append(ids.shape[1])
            scores[:, 3 + len(self) % 3] += 2
            return scores

    tuned, settings = under(DRAFTS, model)
    for each in (model, tuned):
        torch.manual_seed(1)
        seen.append(recorder := Recorder())
        options = {"do_sample": True, "streamer": recorder, "logits_processor": [recorder]}
        each.generate(**prompts(model, 0, (6,)), **FEW_TOKENS, **options)
    assert seen[0] == seen[1] and counts(settings)[2] > 0


def test_drafts_stay_within_the_models_positions():
    config = transformers.GPT2Config(vocab_size=120, n_embd=16, n_layer=1, n_head=2, n_positions=20)
    model = transformers.GPT2LMHeadModel(config).eval()
    tuned, settings = under(DRAFTS, model)
    criteria = [lambda ids, _: torch.tensor([ids.shape[1] > 20])]
    assert torch.equal(*both(model, tuned, stopping_criteria=criteria, min_new_tokens=24))
    assert counts(settings)[2] > 0


def test_it_stops_guessing_where_guesses_fail(monkeypatch):
    monkeypatch.undo()
    model = generator("gpt2")
    tuned, settings = under(DRAFTS, model)
    options = {"no_repeat_ngram_size": 2, "suppress_tokens": [0, 1, 2, *range(15, 120)]}
    assert torch.equal(*both(model, tuned, max_new_tokens=80, **options))
    assert settings.read_back()["drafts"] == f"{NO_EFFECT}no guess was likely enough to try"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beams"),
        ({"use_cache": False}, "without a cache"),
        ({"cache_implementation": "static"}, "no plain cache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"lengths": (3,) * 9}, "too large"),
    ],
)
def test_options_that_make_it_stand_down(options, reason):
    model = generator("llama")
    tuned, settings = under(DRAFTS, model)
    expected, found = (getattr(each, "sequences", each) for each in both(model, tuned, **options))
    assert torch.equal(found, expected)
    assert reason in settings.read_back()["drafts"]


def test_a_hook_that_steers_the_last_position_makes_it_stand_down():
    model = generator("llama")
    tuned, settings = under(DRAFTS, model)

    def steer(_, given):
        given[0][:, -1].neg_()

    for each in (model, tuned):
        each.model.norm.register_forward_pre_hook(steer)
    assert torch.equal(*both(model, tuned))
    assert "hooks" in settings.read_back()["drafts"]


def test_generations_that_overlap_in_threads_leave_the_model_as_it_was():
    model = generator("gpt2")
    tuned, _ = under(DRAFTS, model)
    given, found = prompts(model, 0, (6,)) | FEW_TOKENS | {"min_new_tokens": 24}, []
    has_begun, may_end = threading.Event(), threading.Event()

    def wait(ids, scores):
        has_begun.set()
        may_end.wait()
        return scores

    def later():
        found.append(tuned.generate(**given, logits_processor=[wait]))

    def start(ids, scores):
        if not has_begun.is_set():
            thread.start()
            has_begun.wait()
        return scores

    thread = threading.Thread(target=later, daemon=True)
    found.append(tuned.generate(**given, logits_processor=[start]))
    may_end.set()
    thread.join()
    assert [each.tolist() for each in found] == [model.generate(**given).tolist()] * 2
    assert SLOT not in vars(tuned)
