"""When a loss of accuracy counts, and what a script without labels is held to."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from hotlap.errors import Rejected
from hotlap.pytorch.answers import agreement, answers_in, kind_of, script_picks_classes
from hotlap.runners.evaluation import Evaluation, Undecided, check_metric
from hotlap.scripts.replay import ModelCall
from hotlap.scripts.scoring import ScoredCall, _evaluation, baseline_score


def judged(samples, lost, won, **options):
    """The baseline is right on three quarters of the samples."""

    def right_on(first, last):
        scores = np.array([float(first <= sample < last) for sample in range(samples)])
        return Evaluation("accuracy", scores, np.ones(samples), 1, True, True)

    right = 3 * samples // 4
    try:
        check_metric(right_on(lost, right + won), right_on(0, right), 0.01, **options)
    except Rejected as error:
        return "undecided" if isinstance(error, Undecided) else "rejected"
    return "accepted"


@pytest.mark.parametrize(
    ("samples", "lost", "won", "verdict"),
    [
        (200, 12, 9, "undecided"),  # a loss of 2% that may be chance
        (200, 9, 9, "undecided"),  # no loss, but one of 5% can't be ruled out
        (20, 0, 0, "undecided"),
        (200, 30, 0, "rejected"),
        (20_000, 1200, 900, "rejected"),
        (20_000, 900, 900, "accepted"),
        (20_000, 100, 0, "accepted"),  # a sure loss, within the tolerance
        (200, 0, 0, "accepted"),
    ],
)
def test_a_verdict_needs_enough_samples(samples, lost, won, verdict):
    assert judged(samples, lost, won) == verdict


def test_an_exact_recipe_is_rejected_only_for_a_sure_loss():
    assert judged(20, 1, 0, approximate=False) == "accepted"
    assert judged(200, 30, 0, approximate=False) == "rejected"


# Under autocast the first column moves, by too little for the bound on the outputs to notice.
NUDGED = """
import torch
from torch import nn
class Nudged(nn.Linear):
    def forward(self, x):
        return super().forward(x) + {nudge} * torch.is_autocast_enabled("cpu") * first_column
model, first_column = Nudged({width}, {width}, bias=False).eval(), torch.eye({width})[0]
model.weight.data = torch.eye({width})
with torch.no_grad():
    for _ in range(40):
        answers = model(torch.randn(100, {width})){use}
"""


def compared(**blanks):
    Path("infer.py").write_text(NUDGED.format(**blanks))
    return tiny.compare("infer.py", "amp=bf16", mode="infer").variants[0]


def test_without_labels_classes_must_agree_with_the_baselines():
    row = compared(nudge=0.15, width=3, use=".argmax(1)")
    assert (row.verdict, row.reason[:15]) == ("rejected", "class agreement")
    # The first of three normal draws takes the lead with a density of 1 / (2 √π).
    assert 1 - row.metric == pytest.approx(0.15 / (2 * np.pi**0.5), abs=0.015)


def test_embeddings_are_held_to_their_cosine():
    row = compared(nudge=0.1, width=64, use="")
    assert "cosine 0.9999 against 1.0000" in row.check, row.reason
    assert "100.0% of the 5 nearest neighbours stay among the nearest 10" in row.check


def held_to(kind, found, expected):
    call = ModelCall((), {}, [], "model.", False, None)
    calls = [ScoredCall(call, kind, each, None, 0) for each in expected.chunk(4)]
    return check_metric(_evaluation(calls, list(found.chunk(4))), baseline_score(calls), 0.01)


def test_a_high_cosine_does_not_excuse_other_neighbours():
    expected = torch.randn(200, 64) + 30
    assert "100.0% of the 5" in held_to("cosine", expected + torch.randn(200, 64) / 100, expected)
    with pytest.raises(Rejected, match=r"cosine 0\.99.* nearest neighbours"):
        held_to("cosine", torch.randn(200, 64) + 30, expected)


def test_padding_counts_neither_for_nor_against_an_embedding():
    real, tokens = torch.arange(10) < torch.tensor([[1], [4]]), torch.randn(2, 10, 64)
    changed = tokens.clone()
    changed[0, 0], changed[1, 4:] = -tokens[0, 0], 7
    found, expected = (answers_in({"hidden_state": t}, "cosine", real) for t in (changed, tokens))
    assert agreement(found, expected, "cosine").tolist() == pytest.approx([-1, 1])


def test_a_rerankers_scores_must_keep_their_order():
    expected = torch.randn(200, 1) / 10 - 11
    assert kind_of({"logits": expected}, picks_classes=False) == "rank agreement"
    assert "1.0000 against" in held_to("rank agreement", expected + 0.01, expected)
    with pytest.raises(Rejected, match="rank agreement"):  # though they are only 1% off
        held_to("rank agreement", expected + torch.randn(200, 1) / 10, expected)


@pytest.mark.parametrize(
    ("script", "beside", "picks"),
    [
        ("_, guesses = torch.max(outputs.data, 1)", "", True),
        ("_, guesses = torch.max(model(images), dim=-1)", "", True),
        ("_, guesses = outputs.max(axis=1)", "", True),
        ("print(accuracy(outputs, labels))", "_, guesses = outputs.topk(5)", True),
        ("print(vectors.max(), 1)", "attention = scores.softmax(-1)", False),
    ],
)
def test_class_scores_are_not_taken_for_embeddings(script, beside, picks, monkeypatch, tmp_path):
    for name, text in (("__main__", script), ("beside", beside)):
        (file := tmp_path / f"{name}.py").write_text(text)
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(file)))
    assert script_picks_classes() == picks


def test_with_several_models_the_later_samples_of_the_busiest_count_too():
    def scored(path, count):
        call = ModelCall((), {}, [], path, False, None)
        return ScoredCall(call, "class agreement", torch.zeros(count, dtype=torch.int64), None, 0)

    calls = [scored("first", 1000), scored("second", 200)]
    ours = _evaluation(calls, [(torch.arange(1000) >= 500).long(), calls[1].answers])
    assert ours.value == pytest.approx(0.5)
    with pytest.raises(Rejected, match="class agreement"):
        check_metric(ours, baseline_score(calls), 0.01)
