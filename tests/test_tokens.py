"""Telling real tokens from padding, and counting them."""

import pytest
import torch
from torch import nn

import hotlap
from hotlap.data.tokens import possible_text, real_positions
from hotlap.profiling.step_times import StepTimes
from hotlap.runners.runner import Runner
from hotlap.trials.entry import Entry
from hotlap.trials.rows import baseline_row

LENGTHS = torch.tensor([3, 8, 5, 6])


def draw(*shape, high=1000):
    return torch.randint(5, high, shape, generator=torch.Generator().manual_seed(0))


def cases():
    for width in (8, 12):  # padded to the longest, and to a fixed length
        for side in ("right", "left"):
            real = torch.arange(width) < LENGTHS[:, None]
            real = real if side == "right" else real.flip(1)
            noise = draw(4, width)
            ids, vectors = noise * real, torch.randn(4, width, 16)
            types = (real & (real.cumsum(1) > 2)).long()
            special = (~real | (real.cumsum(1) == 1)).long()
            hidden = torch.zeros(4, width).masked_fill(~real, -torch.inf)
            causal = torch.ones(width, width).triu(1).bool()
            forms = {
                "named": {"input_ids": ids, "token_type_ids": types, "attention_mask": real.long()},
                "any ids": {"input_ids": noise, "attention_mask": real.float()},
                "unnamed": (ids, types, special, real.long(), torch.zeros(4)),
                "key padding": ((ids, causal, ~real), {}),
                "time first": ((vectors.transpose(0, 1),), {"src_key_padding_mask": ~real}),
                "additive": (vectors, hidden),
                "no mask": (ids, torch.zeros_like(ids), torch.zeros(4)),
                "high pad id": noise.masked_fill(~real, 50256),
                "labels first": {"labels": draw(4, 5), "input_ids": ids},
                "two": {"decoder_input_ids": noise, "input_ids": ids, "attention_mask": real},
            }
            for name, tree in forms.items():
                yield pytest.param(tree, real, id=f"{name}, {side}, {width}")


@pytest.mark.parametrize(("tree", "real"), list(cases()))
def test_padding_is_found(tree, real):
    assert torch.equal(real_positions(tree), real)
    assert torch.equal(real_positions(possible_text(tree)), real)


def test_ids_with_time_first_are_read_by_column():
    real = torch.arange(8) < LENGTHS[:, None]
    assert torch.equal(real_positions((draw(4, 8) * real).T), real)


def test_unpadded_text_is_all_real():
    ids = draw(8, 8)
    pairs = (torch.arange(8) >= torch.tensor([2, 3, 4, 5] * 2)[:, None]).long()
    ended = torch.cat([torch.full((8, 1), 101), ids, torch.full((8, 1), 102)], 1)
    characters = draw(64, 32, high=12) - 5
    for tree in (
        ids,
        ended,
        (characters, characters),
        (ids, pairs),
        (ids, pairs, torch.ones_like(ids)),
        (ids, torch.ones(8, 8).tril()),
        (ids, torch.ones(8, 8).triu(1).bool()),
        (ids, (ids % 2).float()),
    ):
        assert real_positions(tree).all()


def test_other_jobs_have_no_tokens():
    images, classes = torch.randn(16, 3, 8, 8), draw(16)
    table = torch.stack([draw(16, high=n + 5) - 5 for n in (3, 200, 50, 4, 90)], 1)
    for tree in (
        (images, classes),
        (images, draw(16, 8, 8)),
        (images, torch.ones(16, 16).tril()[:, :8]),
        (torch.randn(16, 10), draw(16, 10) % 2),
        (draw(16, 6), torch.randn(16, 4), classes),
        (table, classes),
        (draw(16, 2), torch.randn(16)),
        (torch.randn(16, 20, 4), classes),
        draw(16, 64, high=255).to(torch.uint8),
        classes,
        "text",
    ):
        assert real_positions(tree) is None
        assert real_positions(possible_text(tree)) is None


SCRIPT = """
import torch
ids = torch.randint(5, 99, (4, 12)) * (torch.arange(12) < torch.tensor([3, 8, 5, 6])[:, None])
model = torch.nn.Sequential(torch.nn.Embedding(99, 8), torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(100000):
    for _ in range(2):
        model(ids).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_script_counts_the_tokens_of_every_pass(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = hotlap.profile(str(tmp_path / "train.py"))
    found = result.to_dict()
    assert (found["step"]["tokens"], found["step"]["positions"]) == (44, 96)
    assert "real tokens a second" in " ".join(str(result).split())
    assert not any("cumprod" in operator["name"] for operator in found["operators"])


def test_a_row_of_a_comparison_has_real_tokens_a_second(tmp_path):
    ids = draw(4, 12) * (torch.arange(12) < LENGTHS[:, None])
    model = nn.Sequential(nn.Embedding(1000, 8), nn.Flatten(), nn.Linear(96, 2))
    runner = Runner(hotlap.Workload(model, [(ids, torch.zeros(4).long())]), {}, "infer", tmp_path)
    baseline = Entry("baseline", {}, lone_blocks=[runner.advance(2), runner.advance(100)])
    step = StepTimes(baseline.lone_blocks).step()
    assert (step.tokens, step.positions) == (22, 48)
    row = baseline_row(baseline, [], "infer")
    assert row.tokens_per_second == pytest.approx(5.5 * row.samples_per_second)


def test_other_jobs_count_none(tmp_path):
    runner = Runner(hotlap.Workload(nn.Linear(8, 2), [torch.randn(4, 8)]), {}, "infer", tmp_path)
    baseline = Entry("baseline", {}, lone_blocks=[runner.advance(2)])
    assert StepTimes(baseline.lone_blocks).step().tokens is None
    assert baseline_row(baseline, [], "infer").tokens_per_second is None
