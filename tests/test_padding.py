"""The padding knob, against the same model run plainly."""

import copy
import gc
import io
import warnings

import numpy as np
import pytest
import torch
from tiny_transformers import (
    LENGTHS,
    PAD,
    VOCABULARY,
    Translator,
    assert_same_training,
    hugging_face,
    padded,
    tuned,
    warmed,
    work_of,
)
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from hotlap.deferred.nodes import Given, RowWise
from hotlap.knobs.base import NO_EFFECT
from hotlap.pytorch.tensors import tensors_in

PACK, WAYS = {"padding": "pack"}, ["pack", "group", "trim"]
SPED_UP = [
    ("bert", "classify"),
    ("bert", "tag"),
    ("roberta", "classify"),
    ("distilbert", "masked"),
    ("electra", "classify"),
    ("albert", "masked"),
    ("mpnet", "classify"),
    ("modernbert", "masked"),
    ("gpt2", "causal"),
    ("gpt2", "classify"),
    ("gptj", "causal"),
    ("gpt_neox", "causal"),
    ("opt", "causal"),
    ("llama", "causal"),
    ("qwen3", "causal"),
    ("t5", "translate"),
    ("bart", "translate"),
]


def own_loss(batch):
    def step(model):
        output = model(**batch)
        return output.loss, output

    return step


@pytest.mark.parametrize(("kind", "task"), SPED_UP)
def test_packing_leaves_out_work_and_keeps_loss_gradients_and_outputs(kind, task):
    model = hugging_face(kind, task, **{"attn_implementation": "eager"} if kind == "mpnet" else {})
    for left in (False, True)[: 1 + (task == "causal")]:
        batch, ours = padded(task, left), tuned(copy.deepcopy(model), PACK)
        assert work_of(lambda: ours(**batch)) < 0.6 * work_of(lambda: model(**batch))  # noqa: B023
        assert_same_training(model, PACK, own_loss(batch))


@pytest.mark.parametrize(
    ("kind", "task", "reason"),
    [
        ("bert", "answer", "`cross_entropy` in the model"),  # its softmax is over all positions
        ("deberta-v2", "classify", "in the model needs whole tensors"),
        ("convbert", "classify", "in the model needs whole tensors"),
        ("gemma2", "causal", "in the model needs whole tensors"),  # it caps its scores
        ("bloom", "causal", "in the model needs whole tensors"),
        ("mixtral", "causal", "`topk` in the model"),  # and its balancing loss must stay
    ],
)
def test_a_model_that_reads_its_padding_gets_it_and_the_reason_is_given(kind, task, reason):
    effects = assert_same_training(hugging_face(kind, task), PACK, own_loss(padded(task)))
    assert reason in effects["padding"]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_attention_that_hugging_face_writes_out(kind, left):
    model = hugging_face(kind, "causal", attn_implementation="eager")
    assert_same_training(model, PACK, own_loss(padded("causal", left)))


@pytest.mark.parametrize("batch_first", [False, True])
def test_nn_transformer_with_key_padding_masks(batch_first):
    model, ids = Translator(batch_first), padded()["input_ids"]

    def step(model):
        logits = model(ids, ids.flip(0))
        return F.cross_entropy(logits.transpose(1, 2), ids.flip(0), ignore_index=PAD), logits

    ours = tuned(copy.deepcopy(model), PACK)
    assert work_of(lambda: step(ours)) < 0.6 * work_of(lambda: step(model))
    assert_same_training(model, PACK, step)


@pytest.mark.parametrize("way", WAYS)
def test_an_encoder_that_packs_its_own_batches_still_gives_its_zeros(way):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, mask = nn.TransformerEncoder(layer, 2).eval(), padded()["attention_mask"] == 0
    ours, x = tuned(copy.deepcopy(model), {"padding": way}, "infer"), torch.randn(4, 16, 16)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        assert_close(ours(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))


def mean_pooled(hidden, mask):
    mask = mask.unsqueeze(-1).expand(hidden.size()).float()
    return (hidden * mask).sum(1) / mask.sum(1)


POOLINGS = {
    "mean": mean_pooled,
    "first": lambda hidden, mask: hidden[:, 0].cpu().numpy(),
    "last": lambda hidden, mask: hidden[torch.arange(len(mask)), mask.sum(1) - 1] + 0,
    "tokens": lambda hidden, mask: hidden[mask.bool()].tolist(),
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -1e9).max(1).values,
    "each": lambda hidden, mask: [hidden[i, :n].mean(0) for i, n in enumerate(mask.sum(1))],
}


@pytest.mark.parametrize("way", ["pack", "group"])
@pytest.mark.parametrize("pool", POOLINGS.values(), ids=POOLINGS)
def test_the_usual_poolings_never_need_the_padding(way, pool):
    model, batch = hugging_face("bert", "base").eval(), padded(lengths=[5, 90, 3, 9], positions=128)
    ours = warmed(model, way, batch)

    @torch.no_grad()
    def embed(model):
        return torch.as_tensor(np.array(pool(model(**batch)[0], batch["attention_mask"])))

    assert_close(embed(ours), embed(model), atol=1e-5, rtol=1e-4)
    assert work_of(lambda: embed(ours)) < 0.4 * work_of(lambda: embed(model))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def edited_through_a_view(tensor):
    tensor[:, 0].numpy()[:] = 7
    tensor.transpose(0, 1)[1] *= 2
    return tensor


ROUTES = {
    "mean": lambda tensor: tensor.mean(1),
    "last": lambda tensor: tensor[:, -1],
    "numpy": lambda tensor: torch.from_numpy(np.asarray(tensor)),
    "list": lambda tensor: torch.tensor(tensor.tolist()),
    "saved": saved_and_loaded,
    "copied": copy.deepcopy,
    "data": lambda tensor: tensor.data,
    "dlpack": torch.from_dlpack,
    "strided": lambda tensor: tensor[0, :1].as_strided((4, 16), (256, 1), 240),
    "joined": lambda tensor: torch.cat([tensor, tensor]),
    "assigned": lambda tensor: torch.zeros(4, 16, 16).copy_(tensor),
    "scripted": lambda tensor: torch.jit.CompilationUnit("def f(x):\n return x * 2\n").f(tensor),
    "compiled": lambda tensor: torch.compile(lambda x: x.sin(), backend="aot_eager")(tensor),
    "mapped": lambda tensor: torch.vmap(torch.sum)(tensor),
    "parameter": lambda tensor: nn.Parameter(tensor[:, -1].clone()),
    "list key": lambda tensor: tensor[[range(4), [0, 15, 0, 15]]],
    "edited": edited_through_a_view,
}


@pytest.mark.parametrize("way", ["pack", "trim"])
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_padded_positions_have_their_true_values_by_any_route(way, route):
    model, batch = hugging_face("bert", "base").eval(), padded()
    ours = warmed(model, way, batch)
    with torch.no_grad():
        hidden = ours(**batch)[0]
        assert type(hidden) is not torch.Tensor
        assert_close(route(hidden), route(model(**batch)[0]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("later_calls", [0, 3])
def test_they_are_those_of_the_weights_and_inputs_at_the_time_of_the_call(way, later_calls):
    model, batch = hugging_face("bert", "masked").eval(), padded()
    ours = warmed(model, way, batch)
    with torch.inference_mode():
        expected, logits = model(**batch).logits, ours(**batch).logits
    for weight in ours.parameters():
        weight.data.add_(1)
    ours.cls.predictions.transform.transform_act_fn = nn.Tanh()
    batch["input_ids"].clamp_(max=5)
    batch["attention_mask"].fill_(1)
    for _ in range(later_calls):
        ours(**padded(seed=1))
    assert_close(logits, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_keeps_reading_padding_is_told_once_and_runs_plainly(way):
    said, batch = [], padded()
    model = tuned(hugging_face("bert", "base").eval(), {"padding": way}, "infer", said.append)
    with torch.no_grad():
        kinds = [(type(hidden := model(**batch)[0]), hidden.mean(1)) for _ in range(40)]
    assert len(said) == 1 and ("`mean` in the job" in said[0] or "reads padded" in said[0])
    assert sum(kind is torch.Tensor for kind, _ in kinds) > 25


class Pooled(nn.Module):
    """An encoder, and then something that makes its padding or its batch matter."""

    def __init__(self, pool):
        super().__init__()
        self.encoder, self.pool = hugging_face("bert", "base"), pool
        self.extra = self.calls = 0
        self.norm, self.out = nn.BatchNorm1d(16), nn.Linear(16, 16)

    def forward(self, input_ids, attention_mask):
        return self.out(self.pool(self, input_ids, attention_mask))


def encoded(self, ids, mask):
    return self.encoder(ids, mask)[0]


def similarities(self, ids, mask):
    first = encoded(self, ids, mask)[:, 0]
    return (first @ first.T).softmax(1) @ first


def keeping_a_loss(self, ids, mask):
    first = encoded(self, ids, mask)[:, 0]
    self.extra, self.calls = first.square().mean(), self.calls + 1
    return first


TRAPS = {
    "a kept loss": keeping_a_loss,
    "no mask": lambda self, ids, mask: self.encoder(ids)[0][:, 0],
    "mean of all": lambda self, ids, mask: encoded(self, ids, mask).mean(1),
    "batch norm": lambda self, ids, mask: self.norm(encoded(self, ids, mask).mT)[..., 0],
    "in-batch negatives": similarities,
    "length": lambda self, ids, mask: encoded(self, ids, mask)[:, 0] / ids.shape[1],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("trap", TRAPS.values(), ids=TRAPS)
def test_models_whose_results_depend_on_padding_or_the_batch(way, trap):
    batch = padded(lengths=[5, 90, 3, 9], positions=128)

    def step(model):
        output = model(**batch)
        kept = [output, model.norm.running_mean, torch.tensor([model.calls])]
        return output.square().mean() + model.extra, kept

    assert_same_training(Pooled(trap), {"padding": way}, step)


@pytest.mark.parametrize("way", WAYS)
def test_padding_that_begins_to_matter_later(way):
    def mixed(self, ids, mask):
        hidden = encoded(self, ids, mask)
        return hidden[:, 0] + self.extra * hidden.mean(1)

    model, batch = Pooled(mixed).eval(), padded()
    ours = warmed(model, way, batch)
    ours.extra = model.extra = 1
    with torch.no_grad():
        for _ in range(3):
            assert_close(ours(**batch), model(**batch), atol=1e-5, rtol=1e-4)


def test_pooling_with_a_learned_query():
    def pooled(self, ids, mask):
        hidden, query = encoded(self, ids, mask), self.norm.weight.expand(len(ids), 1, 16)
        return F.scaled_dot_product_attention(query, hidden, hidden, mask.bool()[:, None])[:, 0]

    step = lambda model: ((output := model(**padded())).square().mean(), output)  # noqa: E731
    assert assert_same_training(Pooled(pooled), PACK, step)["padding"].startswith("left out")


@pytest.mark.parametrize("way", ["pack", "trim"])
def test_the_saliency_of_an_output_that_was_read_in_part(way):
    def step(model):
        hidden = model(**padded())[0]
        first = hidden[:, 0]
        score = torch.cat([first, first]).cumsum(1).square().mean()
        return score, torch.autograd.grad(score, [hidden], retain_graph=True)

    assert_same_training(hugging_face("bert", "base"), {"padding": way}, step)


def test_a_write_through_a_view_that_has_no_rule_reaches_values_and_gradients():
    def step(model):
        hidden = model(**padded())[0] * 1
        hidden[0].ravel().mul_(2)
        return hidden.square().mean(), hidden

    assert_same_training(hugging_face("bert", "base"), PACK, step)


@pytest.mark.parametrize("way", ["pack", "trim"])
def test_outputs_that_the_job_keeps_hold_on_to_no_earlier_call(way):
    model = tuned(hugging_face("bert", "base"), {"padding": way})
    kept, total, counts = [], 0, []

    def living_nodes():
        gc.collect()
        return sum(type(each) in (RowWise, Given) for each in gc.get_objects())

    for index in range(24):
        hidden = model(**(batch := padded(seed=index)))[0]
        mean_pooled(hidden, batch["attention_mask"]).square().mean().backward()
        kept.append(hidden[:, 3].detach())
        total = total + hidden.detach()
        counts += [living_nodes()] if index in (3, 4, 5, 23) else []
    assert counts[-1] <= max(counts[:-1])
    assert kept[2].family.tensor.grad_fn is None


def test_a_head_that_starts_at_zero_does_not_hide_that_padding_matters():
    model, batch = Pooled(TRAPS["mean of all"]), padded()
    nn.init.zeros_(model.out.weight)
    step = lambda model: ((output := model(**batch)).sum(), output)  # noqa: E731
    effects = assert_same_training(model, {"padding": "trim"}, step)
    assert effects["padding"].startswith(f"{NO_EFFECT}the model's results depend")


@pytest.mark.parametrize(("kind", "is_cut"), [("gpt2", False), ("llama", True)])
def test_left_padding_is_cut_only_where_positions_are_relative(kind, is_cut):
    batch = padded("causal", left=True, lengths=(5, 7, 3, 6)) | {"use_cache": False}
    batch["labels"][batch["attention_mask"].cumsum(1) < 2] = -100
    effects = assert_same_training(
        hugging_face(kind, "causal"), {"padding": "trim"}, own_loss(batch)
    )
    assert effects["padding"].startswith("left out 28%" if is_cut else NO_EFFECT)


def test_a_label_in_the_padding_of_a_later_batch_is_not_cut_off():
    model, batch = hugging_face("bert", "tag"), padded("tag")
    ours = tuned(copy.deepcopy(model), {"padding": "trim"})
    whole, _, cut = (work_of(lambda: ours(**batch)) for _ in range(3))
    assert cut < whole
    batch["labels"][0, -1] = 1
    assert_close(ours(**batch).loss, model(**batch).loss)


@pytest.mark.parametrize("way", WAYS)
def test_the_loss_curve_stays_on_the_baselines(way):
    def curve(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for seed in range(12):
            output = model(**padded("masked", seed=seed, lengths=np.roll(LENGTHS, seed)))
            optimizer.zero_grad()
            output.loss.backward()
            optimizer.step()
            losses += [output.loss.item(), output.logits.mean().item() if seed == 9 else 0]
        return losses

    model = hugging_face("bert", "masked")
    assert curve(tuned(copy.deepcopy(model), {"padding": way})) == pytest.approx(
        curve(model), abs=1e-3
    )


def test_dropout_keeps_its_distribution_and_follows_the_seed():
    model, batch = hugging_face("bert", "classify", dropout=0.3), padded(lengths=[5] * 400)
    batch["input_ids"][:] = batch["input_ids"][0].clone()
    ours = tuned(copy.deepcopy(model), PACK)

    def logits(model, seed):
        torch.manual_seed(seed)
        return model(**batch).logits.detach()

    assert torch.equal(logits(ours, 0), logits(ours, 0))
    assert not torch.equal(logits(ours, 0), logits(ours, 1))
    found, expected = (torch.cat([logits(each, s) for s in range(5)]) for each in (ours, model))
    assert_close(found.mean(0), expected.mean(0), atol=0.15 * expected.std().item(), rtol=0)
    assert_close(found.std(0), expected.std(0), atol=0, rtol=0.12)


def test_logits_read_later_come_from_the_same_dropout_as_the_loss():
    batch = padded("masked")
    output = tuned(hugging_face("bert", "masked", dropout=0.3), PACK)(**batch)
    logits = output.logits.contiguous().double().view(-1, VOCABULARY).cumsum(0).diff(dim=0)
    labels = batch["labels"].flatten()
    assert_close(
        F.cross_entropy(torch.cat([output.logits[0, :1], logits.float()]), labels), output.loss
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant):
    model = hugging_face("bert", "classify")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(model, PACK, own_loss(padded("classify")))


def test_with_autocast():
    model, batch = hugging_face("llama", "causal"), padded("causal")
    both, alone = (tuned(copy.deepcopy(model), r | {"amp": "bf16"}) for r in (PACK, {}))
    assert work_of(lambda: both(**batch)) < 0.6 * work_of(lambda: alone(**batch))
    ours, expected = both(**batch), alone(**batch)
    for output in (ours, expected):
        output.loss.backward()
    assert_close(list(tensors_in(ours)), list(tensors_in(expected)), atol=0.1, rtol=0.05)
    assert_close(both.lm_head.weight.grad, alone.lm_head.weight.grad, atol=0.01, rtol=0.05)


def test_generation_gives_the_same_text():
    model, batch = hugging_face("llama", "causal").eval(), padded(left=True)
    for way in WAYS:
        ours = tuned(copy.deepcopy(model), {"padding": way}, "infer")
        texts = [
            each.generate(**batch, max_new_tokens=6, do_sample=False) for each in (ours, model)
        ]
        assert torch.equal(*texts)
