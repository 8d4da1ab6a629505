"""The logits knob, against the same model run plainly."""

import copy

import pytest
import torch
from tiny_transformers import VOCABULARY, assert_same_training, hugging_face, padded, tuned, work_of
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from hotlap.deferred import kernels
from hotlap.deferred.rules import loss as loss_rules
from hotlap.errors import HotlapError

RECIPES = [{"logits": "needed"}, {"logits": "chunked"}, {"logits": "chunked", "padding": "pack"}]
BATCH = padded("masked")
LABELS = BATCH["labels"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (kernels, loss_rules):
        monkeypatch.setattr(module, "LOGITS_IN_A_CHUNK", 3 * VOCABULARY)


class Tied(nn.Module):
    def __init__(self, cap=None):
        super().__init__()
        self.embed, self.cap = nn.Embedding(VOCABULARY, 16, padding_idx=0), cap
        self.mix, self.bias = nn.Linear(16, 16), nn.Parameter(torch.randn(VOCABULARY))

    def forward(self, ids):
        hidden = self.mix(self.embed(ids).cumsum(1) + self.embed(ids.flip(1))).tanh()
        logits = F.linear(hidden, self.embed.weight, self.bias)
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


def flat(logits, **options):
    return F.cross_entropy(logits.view(-1, VOCABULARY), LABELS.view(-1), **options)


def log_likelihood(logits):
    chosen = logits.log_softmax(-1).gather(2, LABELS.clamp(min=0)[..., None]).squeeze(-1)
    return -(chosen * (LABELS >= 0)).sum(1).mean()


LOSSES = {
    "mean": flat,
    "items in batch": lambda logits: flat(logits, reduction="sum") / 50,
    "each": lambda logits: (flat(logits, reduction="none") * torch.arange(64)).mean(),
    "smoothed": lambda logits: flat(logits, label_smoothing=0.2),
    "weighted": lambda logits: flat(logits, weight=torch.linspace(0.5, 2, VOCABULARY)),
    "shifted": lambda logits: F.cross_entropy(
        logits[:, :-1].contiguous().view(-1, VOCABULARY), LABELS[:, 1:].reshape(-1)
    ),
    "transposed": lambda logits: nn.CrossEntropyLoss()(logits.permute(0, 2, 1), LABELS),
    "nll": lambda logits: F.nll_loss(logits.log_softmax(2).flatten(0, 1), LABELS.flatten()),
    "picked": lambda logits: F.cross_entropy(logits[LABELS >= 0], LABELS[LABELS >= 0]),
    "log-likelihood": log_likelihood,
    "no label": lambda logits: F.cross_entropy(logits.mT, torch.full_like(LABELS, -100)),
}


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("recipe", RECIPES[:2], ids=str)
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_of_the_scripts_own_on_tied_weights(loss, recipe, cap):
    def step(model):
        return loss(logits := model(BATCH["input_ids"])), logits

    model = Tied(cap)
    ours = tuned(copy.deepcopy(model), recipe)
    assert work_of(lambda: step(ours)) < 0.4 * work_of(lambda: step(model))
    assert_same_training(model, recipe, step)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize(("kind", "task"), [("bert", "masked"), ("gpt2", "causal")])
@pytest.mark.parametrize("labels", [LABELS, torch.full_like(LABELS, -100)], ids=["some", "none"])
def test_hugging_faces_losses(kind, task, recipe, labels):
    def step(model):
        output = model(**BATCH | {"labels": labels}, num_items_in_batch=20)
        return output.loss, output.logits

    effect = assert_same_training(hugging_face(kind, task), recipe, step)["logits"]
    count = int((labels[:, task == "causal" :] >= 0).sum())
    in_chunks = ", in chunks" * (count > 0 and recipe["logits"] == "chunked")
    assert effect == f"computed {count / 64:.0%} of the logits{in_chunks}"


def test_chunks_keep_no_logits_for_backward():
    def largest_saved(recipe):
        labels = BATCH["input_ids"].repeat(8, 1)
        loss = F.cross_entropy(tuned(Tied(), recipe)(labels).mT, labels)
        sizes, waiting = [], [loss.grad_fn]
        while waiting:
            node = waiting.pop()
            waiting += [each for each, _ in node.next_functions if each]
            saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved")]
            saved += getattr(node, "saved_tensors", [])
            sizes += [each.numel() for each in saved if isinstance(each, torch.Tensor)]
        return max(sizes)

    assert largest_saved({"logits": "needed"}) == 512 * VOCABULARY
    assert largest_saved({"logits": "chunked"}) == 512 * 16


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_second_derivatives(recipe):
    def step(model):
        loss = flat(model(BATCH["input_ids"]))
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(each.square().sum() for each in slopes), loss

    assert_same_training(Tied(), recipe, step)


def test_inference_computes_only_the_position_that_is_read():
    model = Tied().eval()
    ours = tuned(copy.deepcopy(model), RECIPES[0], "infer")
    last = torch.no_grad()(lambda model: model(BATCH["input_ids"])[:, -1].softmax(-1))
    assert_close(last(ours), last(model))
    assert work_of(lambda: last(ours)) < 0.2 * work_of(lambda: last(model))


def by_hook(output, tensor):
    tensor.register_hook((seen := []).append)
    output.loss.backward()
    return seen


def by_retaining(output, tensor):
    tensor.retain_grad()
    output.loss.backward()
    return tensor.grad


@pytest.mark.parametrize(
    "ask", [by_hook, by_retaining, lambda o, t: torch.autograd.grad(o.loss, t)]
)
@pytest.mark.parametrize("pick", [lambda o: o.logits, lambda o: o.hidden_states[1]])
def test_the_gradients_of_outputs_that_the_loss_has_read(ask, pick):
    model = hugging_face("bert", "masked")
    both = tuned(copy.deepcopy(model), {"padding": "pack"}), model
    outputs = [each(**BATCH, output_hidden_states=True) for each in both]
    assert_close(*(ask(output, pick(output)) for output in outputs), atol=1e-5, rtol=1e-3)


def test_the_gradient_of_logits_that_were_never_whole_is_refused():
    output = tuned(hugging_face("gpt2", "causal"), {"logits": "chunked"})(**BATCH)
    with pytest.raises(HotlapError, match="out of the recipe"):
        output.logits.retain_grad()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3  # so that it shows whether this ran


SCRIPTED = torch.jit.CompilationUnit("def f(x):\n return x * 2\n").f
BOUND_EARLY = torch._C._FunctionBase.__dict__["apply"].__get__(None, Doubling)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Doubling.apply(x),
        BOUND_EARLY,
        SCRIPTED,
        torch.compile(lambda x: x * 2, backend="aot_eager"),
    ],
    ids=["custom", "bound early", "scripted", "compiled"],
)
def test_gradients_pass_through_code_that_knows_nothing_of_deferring(function):
    def step(model):
        return flat(logits := function(model(BATCH["input_ids"]))), logits

    assert_same_training(Tied(), RECIPES[0], step)
