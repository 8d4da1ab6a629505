"""The knobs for transformers through the commands: found, checked, and handed back."""

from pathlib import Path

import pytest
import tiny
import torch
from tiny_transformers import PAD, VOCABULARY, SmallGpt, padded
from torch import nn
from torch.nn import functional as F

import hotlap
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT

OURS = {"padding", "logits", "unread-logits", "attention", "written-out-attention"}
LENGTHS = (5, 40, 3, 9)


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, outputs=VOCABULARY):
        super().__init__()
        self.embed, self.out = nn.Embedding(VOCABULARY, 16), nn.Linear(16, outputs)
        self.norm, self.project, self.dropout = nn.LayerNorm(16), nn.Linear(16, 48), dropout

    def forward(self, input_ids, attention_mask):
        x = F.dropout(self.embed(input_ids), self.dropout, self.training)
        q, k, v = self.project(self.norm(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(
            q, k, v, attention_mask.bool()[:, None, None], self.dropout * self.training
        )
        return self.out(x + seen.transpose(1, 2).flatten(2))


def texts(task="masked", lengths=LENGTHS, positions=64):
    return [
        padded(task, seed=seed, lengths=lengths[seed:] + lengths[:seed], positions=positions)
        for seed in range(4)
    ]


def labelled_loss(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"])
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def test_profile_says_how_much_is_padding_and_how_many_logits_have_no_label():
    data = [
        each | {"labels": each["input_ids"].masked_fill(each["input_ids"] == PAD, -100)}
        for each in texts()
    ]
    model = Encoder(outputs=4000)
    found = tiny.profile(model, data, step=labelled_loss)["finding"]
    share = f"{1 - sum(LENGTHS) / 256:.0%}"
    assert found["padding"]["message"].startswith(f"{share} of the tokens are padding: about ")
    assert found["padding"]["recipe"] == "padding=pack"
    assert found["unread-logits"]["message"].startswith(f"{share} of the logits have no label")
    assert "written-out-attention" not in found


def test_with_nothing_to_leave_out_they_are_not_offered():
    data = [each | {"labels": each["input_ids"]} for each in texts(lengths=(64,) * 4)]
    assert not OURS & tiny.profile(Encoder(0.1), data, step=labelled_loss)["finding"].keys()


def test_profile_finds_attention_that_is_written_out_and_can_profile_it_fused():
    ids, loss = (
        torch.randint(3, VOCABULARY, (2, 256)),
        lambda logits, ids: F.cross_entropy(logits.mT, ids),
    )
    plain = tiny.profile(SmallGpt(), [(ids, ids)], loss=loss)
    assert plain["finding"]["written-out-attention"]["recipe"] == "attention=fused"
    fused = tiny.profile(SmallGpt(), [(ids, ids)], loss=loss, recipe={"attention": "fused"})
    assert fused["effects"] == {"attention": "attention runs fused"}
    assert fused["totals"]["forward_flops"] == plain["totals"]["forward_flops"]


SCRIPT = """
import torch
from test_text_jobs import Encoder, labelled_loss, texts

torch.manual_seed(0)
model, data = Encoder(dropout=0.2), texts()
optimizer = torch.optim.AdamW(model.parameters())
for batch in data * 2000:
    optimizer.zero_grad()
    labelled_loss(model, batch).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("as_script", [False, True])
def test_each_passes_the_exact_check_with_dropout_on(as_script):
    job = hotlap.Workload(Encoder(dropout=0.2), texts(), step=labelled_loss)
    if as_script:
        Path(job := "train.py").write_text(
            f"import sys\nsys.path += [{str(Path(__file__).parent)!r}]{SCRIPT}"
        )
    variants = ["padding=pack,dropout=cheap", "padding=trim", "logits=needed"]
    for row in tiny.compare(job, variants).to_dict()["variants"]:
        assert "outputs, gradients and updates match" in row["check"], row["reason"]
        assert not next(iter(row["effects"].values())).startswith(NO_EFFECT)


def test_grouping_goes_with_an_engine_and_into_the_saved_model():
    model, data = Encoder().eval(), texts("base", (5, 128, 3, 9, 12, 70), 128)
    recipe = {"padding": "group", "engine": "onnxruntime"}
    result = tiny.tune(hotlap.Workload(model, data), [], mode="infer", recipe=recipe, out="run")
    assert result.to_dict()["baseline"]["effects"]["padding"].startswith("left out")
    assert result.to_dict()["artifact"]["recipe"]["padding"] == "group"
    batch = padded(seed=9, lengths=(100, 4, 7), positions=128)
    with torch.no_grad():
        torch.testing.assert_close(hotlap.load("run")(**batch), model(**batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"padding": "pack", "compile": "on"}, "which compile can't"),
        ({"padding": "trim", "logits": "needed"}, "goes with padding=pack"),
        ({"padding": "trim", "compile": "on"}, None),
    ],
)
def test_what_goes_together(recipe, words):
    reason = registry.why_unavailable(recipe, registry.Situation(mode="train"))
    assert words in reason if words else reason is None
