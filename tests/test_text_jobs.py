"""The knobs for transformers through the commands: found, checked, and handed back."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from tiny_transformers import PAD, VOCABULARY, SmallGpt, assert_same_training, padded
from torch import nn
from torch.nn import functional as F

import hotlap
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT
from hotlap.knobs.recording import Recording
from hotlap.profiling.step_times import StepTimes
from hotlap.recipe import label
from hotlap.runners.runner import Runner

OURS = ("padding", "logits", "attention")
LENGTHS = (5, 40, 3, 9)


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.out = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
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


def offered(model, data, **options):
    """The knobs' messages, where calling an operator costs nothing."""
    runner = Runner(hotlap.Workload(model, data, **options), {}, "train", Path())
    step, operators = StepTimes([runner.advance(4)]).step(), tiny.recording_of(runner).operators
    recording = Recording(step, operators=replace(operators, call_seconds=0))
    situation = replace(runner.situation, recording=recording)
    found = (each for name in OURS for each in registry.find_knob(name).opportunities(situation))
    return {label(each.settings): each.bottleneck.message for each in found}


def labelled(batches):
    ids = [each["input_ids"] for each in batches]
    return [
        b | {"labels": i.masked_fill(i == PAD, -100)} for b, i in zip(batches, ids, strict=True)
    ]


def test_they_say_how_much_is_padding_and_how_many_logits_have_no_label():
    found = offered(Encoder(), labelled(texts()), step=labelled_loss)
    assert found.keys() == {"padding=pack", "padding=trim", "logits=needed"}
    assert found["padding=pack"].startswith("78% of the tokens are padding: about 4.5× to gain")
    assert found["logits=needed"].startswith("78% of the logits have no label")


def test_with_nothing_to_leave_out_they_are_not_offered():
    assert not offered(Encoder(0.1), labelled(texts(lengths=(64,) * 4)), step=labelled_loss)


def test_attention_that_is_written_out_is_found_and_can_be_profiled_fused():
    ids = torch.randint(3, VOCABULARY, (2, 256))
    job = {"data": [(ids, ids)], "loss": lambda logits, ids: F.cross_entropy(logits.mT, ids)}
    assert offered(SmallGpt(), **job).keys() == {"attention=fused"}
    fused = tiny.profile(SmallGpt(), **job, recipe={"attention": "fused"})
    assert fused["effects"] == {"attention": "attention runs fused"}
    linear, attention = 32 * (96 + VOCABULARY), 2 * 256 * 32
    assert fused["totals"]["forward_flops"] == 2 * 512 * (linear + attention)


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


@pytest.mark.parametrize(
    ("as_script", "variants"),
    [(False, ["padding=trim", "logits=needed"]), (True, ["padding=pack,dropout=cheap"])],
)
def test_each_passes_the_exact_check_with_dropout_on(as_script, variants):
    job = hotlap.Workload(Encoder(dropout=0.2), texts(), step=labelled_loss)
    if as_script:
        Path(job := "train.py").write_text(
            f"import sys\nsys.path += [{str(Path(__file__).parent)!r}]{SCRIPT}"
        )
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


@pytest.mark.gpu
@pytest.mark.parametrize("knob", ["padding=pack", "padding=trim", "logits=needed"])
def test_on_a_gpu(knob):
    batch = {name: tensor.cuda() for name, tensor in texts()[0].items()}
    step = lambda model: (labelled_loss(model, batch), [])  # noqa: E731
    (effect,) = assert_same_training(Encoder().cuda(), registry.resolve(knob), step).values()
    assert not effect.startswith(NO_EFFECT)


@pytest.mark.gpu
def test_attention_on_a_gpu():
    ids = padded()["input_ids"].cuda()
    step = lambda model: ((logits := model(ids)).square().mean(), logits)  # noqa: E731
    effects = assert_same_training(SmallGpt().cuda(), {"attention": "fused"}, step)
    assert effects == {"attention": "attention runs fused"}
