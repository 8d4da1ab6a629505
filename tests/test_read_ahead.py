"""read_ahead: the loop sees what it would have seen, whatever it and its data set do."""

import random
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hotlap
from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings

SAMPLES = 120
GAIN = [1.0]


class Rows(Dataset):
    def __init__(self, fetching=lambda self, index: 0):
        self.rows = np.random.default_rng(0).normal(size=(SAMPLES, 64)).astype("float32")
        self.fetching, self.offset, self.count = fetching, 0, 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.rows[index] + self.offset + self.fetching(self, index), index


class Model(nn.Module):
    def __init__(self, twist=lambda self, x: x):
        super().__init__()
        self.layer, self.twist, self.scale = nn.Linear(64, 20), twist, 1.0

    def forward(self, x):
        SIZES.append(len(x))
        return {"logits": self.layer(self.twist(self, x.flatten(1))) * self.scale}


SIZES = []


def counting(data, index):
    data.count += 1
    return data.count


def noting(model, x):
    model.scale += 0.1
    return x


def at(step, action):
    return lambda now, *given: action(*given) if now == step else None


def run(folder, recipe, data=(), model=(), in_loop=lambda *_: None, given=lambda x: x, **options):
    torch.manual_seed(0)
    random.seed(0)
    SIZES.clear()
    data, model, seen, GAIN[0] = Rows(*data), Model(*model).eval(), [], 1.0
    settings = Settings(recipe, Context("infer", torch.device("cpu"), folder, is_script=True))
    settings.on_model(model)
    with torch.no_grad():
        for step, (x, index) in enumerate(settings.on_loader(DataLoader(data, **options))):
            in_loop(step, x, data, model)
            seen.append([model(given(x))["logits"], index, torch.tensor(random.random())])
    return seen, settings.read_back().get("read_ahead")


def same_as_plain(folder, **case):
    (expected, _), (found, effect) = (run(folder, r, **case) for r in ({}, {"read_ahead": "on"}))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return effect


@pytest.mark.parametrize(
    "case",
    [{}, {"shuffle": True}, {"num_workers": 1}, {"given": lambda x: x.view(1, 8, 8)}],
    ids=["plain", "shuffled", "workers", "reshaped"],
)
def test_most_calls_are_answered_from_batches(case, tmp_path):
    assert same_as_plain(tmp_path, **case).startswith("answered")
    assert max(SIZES) == 32
    assert len(SIZES) < SAMPLES / 3


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"model": [lambda _, x: x - x.mean(0) / 2]}, "another result in a batch"),
        ({"model": [lambda _, x: x[:1]]}, "a row for each sample"),
        ({"model": [lambda _, x: x + torch.rand(64)]}, "draws random numbers"),
        ({"model": [lambda _, x: x.add_(1)]}, "in place"),
        ({"model": [noting]}, "keep changing"),
        ({"data": [counting]}, "`dataset.count` changes as samples are fetched"),
        ({"data": [lambda *_: random.random()]}, "draws random numbers"),
        ({"given": lambda x: x * 2}, "isn't given the loader's sample"),
        ({"in_loop": lambda step, x, data, _: data.rows.__iadd__(1)}, "changes `dataset.rows`"),
        (
            {
                "model": [lambda _, x: x * GAIN[0]],
                "in_loop": lambda step, *_: GAIN.__setitem__(0, step),
            },
            "another result",
        ),
    ],
)
def test_it_leaves_alone_what_batching_would_change(case, reason, tmp_path):
    effect = same_as_plain(tmp_path, **case)
    assert effect.startswith("no effect")
    assert reason in effect


@pytest.mark.parametrize(
    "case",
    [
        {"in_loop": at(50, lambda x, data, model: x.neg_())},
        {"in_loop": at(50, lambda x, data, model: setattr(data, "offset", 3))},
        {"in_loop": at(50, lambda x, data, model: setattr(model, "scale", 3))},
        {"in_loop": at(50, lambda x, data, model: model.layer.weight.data.neg_())},
        {"data": [lambda _, index: random.random() if index == 50 else 0]},
        {
            "data": [lambda _, index: 100 * (index == 50)],
            "model": [lambda _, x: x / 255 if x.max() > 50 else x],
        },
    ],
    ids=["input", "data set", "attribute", "weight", "rare draw", "branch on the batch"],
)
def test_a_late_change_is_followed(case, tmp_path):
    assert same_as_plain(tmp_path, **case).startswith("answered")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_comes_in_its_turn(workers, tmp_path):
    steps, failing = [], [lambda _, index: 1 // (index - 50)]
    with pytest.raises(ZeroDivisionError):
        run(
            tmp_path,
            {"read_ahead": "on"},
            failing,
            in_loop=lambda step, *_: steps.append(step),
            num_workers=workers,
        )
    assert steps == list(range(50))


# A call takes 2 ms whatever its size.
ONE_BY_ONE = """
import time, torch
from torch.utils.data import DataLoader
class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.002)
        return super().forward(x)
model, rows = Slow(8, 8).eval(), torch.randn(3000, 8)
with torch.no_grad():
    for x in {batches}:
        model(x)
"""


def test_a_trial_shows_the_gain():
    Path("infer.py").write_text(ONE_BY_ONE.format(batches="DataLoader(rows)"))
    (row,) = tiny.compare("infer.py", "read_ahead=on", mode="infer").variants
    assert row.speedup.value > 2, row.reason
    assert "matched single calls" in row.check


def test_without_a_loader_the_measured_gain_is_advice():
    Path("infer.py").write_text(ONE_BY_ONE.format(batches="rows.split(1)"))
    findings = hotlap.profile("infer.py", mode="infer", steps=20).to_dict()["findings"]
    (found,) = [each for each in findings if each["code"] == "one-at-a-time"]
    assert "in a batch of 32" in found["evidence"]
    assert found["gain"] > 3
    assert not found["knobs"]
