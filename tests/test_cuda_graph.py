"""Training under cuda_graph against the same training without: on a stand-in, and on a GPU."""

import copy
import gc
import random
import sys
import types
import weakref
from contextlib import ExitStack
from pathlib import Path

import cpu_graphs
import numpy as np
import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hotlap
from hotlap import Workload
from hotlap.graphs import replayer
from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment

STEPS = 24
WHOLE, PASSES = "the whole step is one graph", "a graph each for the forward and the backward pass"
TEMPERATURE = 1.0

pytestmark = pytest.mark.filterwarnings("ignore:hotlap. cuda_graph")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        cpu_graphs.install(monkeypatch.setattr)
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(1)
    return request.param


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def data(device, shape=(8,), steps=STEPS):
    inputs = torch.randn(steps, 8, *shape, generator=torch.Generator().manual_seed(1)).to(device)
    return [(x, x.flatten(1)[:, :3].argmax(1)) for x in inputs]


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return f"test_cuda_graph.py, line {1 + next(i for i, s in enumerate(lines) if text in s)} "


def stepped(make, device, recipe, between=lambda applied, index: None, shape=(8,)):
    """The losses and the final state of the workload that `make` gives, and what was applied."""
    seed()
    workload = make()
    workload.model.to(device)
    applied, losses = hotlap.apply(recipe, workload), []
    for index, batch in enumerate(workload.data or data(device, shape)):
        losses.append(applied.step(batch))
        between(applied, index)
    return (torch.stack(losses), dict(workload.model.state_dict())), applied


def effect_on_steps(make, device, between=lambda applied, index: None, also="", **options):
    """What the knob says that it did, once the results are known to be the plain ones."""
    expected, _ = stepped(make, device, also or {}, between, **options)
    found, applied = stepped(make, device, f"cuda_graph=on,{also}".strip(","), between, **options)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    return applied._runner.settings.read_back()["cuda_graph"]


def effect_on_loop(loop, device, tmp_path, also=None):
    """The same for a loop that knows nothing of hotlap, and returns its results."""
    said, results = [], []
    for recipe in (also or {}, {"cuda_graph": "on", **(also or {})}):
        applier = Applier(recipe, "train", tmp_path, pytest.fail)
        applier.context.on_fall_back = lambda name, message: said.append(message)
        with ExitStack() as stack:
            if recipe:
                Attachment(applier).attach(stack)
            seed()
            results.append(loop(device))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return said[0] if said else applier.settings.read_back()["cuda_graph"]


def replays(effect):
    return int(effect.split("replayed in ")[1].split()[0])


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


@pytest.mark.parametrize("optimizer", [sgd, torch.optim.AdamW])
def test_the_whole_step_follows_a_schedule_with_dropout_and_batch_norm(device, optimizer):
    def make():
        model = tiny.convnet(dropout=0.3)
        model[0].bias = None  # Adam would make whole steps of its rounding noise
        return Workload(model, [], optimizer=optimizer)

    def decay(applied, index):
        group = applied.optimizer.param_groups[0]
        assert type(group["lr"]) is float and not group.get("capturable") and not group["fused"]
        group["lr"] *= 0.9

    effect = effect_on_steps(make, device, decay, shape=(3, 8, 8))
    assert effect.startswith(WHOLE) and replays(effect) == STEPS - 3


def test_a_replay_runs_none_of_the_steps_python(device):
    applied, ran = hotlap.apply("cuda_graph=on", Workload(tiny.mlp().to(device), [])), []
    batches = data(device)
    for batch in batches[:6]:
        applied.step(batch)
    sys.settrace(lambda frame, *_: ran.append(frame.f_code.co_name))
    try:
        applied.step(batches[6])
    finally:
        sys.settrace(None)
    assert "replay" in ran and not {"forward", "backward", "adam"} & set(ran)


def test_short_batches_and_loaded_checkpoints_come_between_replays(device):
    def make():
        batches = data(device)
        batches[9], batches[19] = ((x[:3], y[:3]) for x, y in (batches[9], batches[19]))
        return Workload(tiny.mlp(), batches)

    def reload(applied, index):
        if index == 12:
            state = copy.deepcopy(applied.optimizer.state_dict())
            state["state"][0]["exp_avg"].zero_()
            applied.optimizer.load_state_dict(state)

    assert replays(effect_on_steps(make, device, reload)) >= STEPS - 10


class Scaled(nn.Module):
    """Each of its factors is a Python value of another kind."""

    by_class = 1.0

    def __init__(self):
        super().__init__()
        self.inner, self.drop = tiny.mlp(), nn.Dropout(0.1)
        self.factor_1 = 1.0
        self.own, self.listed, self.array = 1.0, [1.0], np.ones(1)
        self.config, enclosed = types.SimpleNamespace(factor=1.0), 1.0

        def set_enclosed(value):
            nonlocal enclosed
            enclosed = value

        self.enclosed, self.set_enclosed = lambda: enclosed, set_enclosed

    def forward(self, x):
        computed = getattr(self, f"factor_{len(self.listed)}")
        factor = (
            computed * self.own * self.listed[0] * self.config.factor * self.by_class * TEMPERATURE
        )
        return self.inner(self.drop(x)) * (factor * self.enclosed() * float(self.array[0]))


CHANGES = {
    "attribute": lambda model, patch: setattr(model, "own", 3.0),
    "computed name": lambda model, patch: setattr(model, "factor_1", 3.0),
    "list": lambda model, patch: model.listed.__setitem__(0, 3.0),
    "array": lambda model, patch: model.array.fill(3.0),
    "config": lambda model, patch: setattr(model.config, "factor", 3.0),
    "class": lambda model, patch: patch.setattr(Scaled, "by_class", 3.0),
    "shadowed": lambda model, patch: setattr(model, "by_class", 3.0),
    "global": lambda model, patch: patch.setitem(globals(), "TEMPERATURE", 3.0),
    "closure": lambda model, patch: model.set_enclosed(3.0),
    "dropout": lambda model, patch: setattr(model.drop, "p", 0.6),
    "evaluation": lambda model, patch: model.drop.eval(),
    "layer": lambda model, patch: model.inner.__setitem__(1, nn.Tanh()),
    "hook": lambda model, patch: model.inner.register_forward_hook(lambda m, i, out: 3 * out),
    "frozen": lambda model, patch: model.inner[0].requires_grad_(False),
    "data": lambda model, patch: setattr(w := model.inner[0].weight, "data", w.data * 3),
    "gradient hook": lambda model, patch: model.inner[0].weight.register_hook(lambda g: 0 * g),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_changes_in_python_reaches_the_next_step(device, change, tmp_path):
    def changing(model, index, patch):
        if index == 10:
            CHANGES[change](model, patch)
        if index == STEPS - 1:
            patch.undo()

    patch = pytest.MonkeyPatch()
    effect = effect_on_steps(
        lambda: Workload(Scaled(), [], optimizer=sgd),
        device,
        lambda applied, index: changing(applied.model, index, patch),
    )
    assert replays(effect) >= STEPS - 8

    def loop(device):
        model = Scaled().to(device)
        optimizer = sgd(model.parameters())
        for index, (x, y) in enumerate(data(device)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            changing(model, index, patch)
        return dict(model.state_dict())

    assert replays(effect_on_loop(loop, device, tmp_path)) >= STEPS - 8


def reading_a_value(self, x):
    return self.inner(x / x.abs().max().item())


def branching(self, x):
    return self.inner(x if x.sum() > 0 else -x)


def masking(self, x):
    return self.inner(x) + x[x > 0].mean()


def printing(self, x):
    print("a step")
    return self.inner(x)


def drawing(self, x):
    return self.inner(x * random.random())


def counting(self, x):
    self.count += 1
    return self.inner(x * self.count / 10)


def keeping(self, x):
    self.kept.append(x.mean())
    return self.inner(x) * len(self.kept)


def hooking(self, x):
    (out := self.inner(x)).register_hook(torch.neg)
    return out


def drawing_after_the_first_call(self, x):
    if not self.count:
        self.count = 1
        return self.inner(x)
    return self.inner(x * random.uniform(0, 2))


def recomputing(self, x):
    return checkpoint(lambda x: self.inner(F.dropout(x)), x, use_reentrant=False)


def drawing_in_numpy(self, x):
    return self.inner(x * np.random.rand())


def drawing_privately(self, x):
    return self.inner(x * self.generator.random())


@pytest.mark.parametrize(
    ("forward", "line", "deed"),
    [
        (reading_a_value, "x.abs().max()", "reads a tensor's values"),
        (branching, "x if x.sum()", "reads a tensor's values"),
        (masking, "x[x > 0]", "shape depends on the data"),
        (printing, "print(", "prints"),
        (drawing, "x * random.random", "draws random numbers in Python"),
        (counting, "self.count += 1", "`count`, which keeps changing"),
        (keeping, "self.kept.append", "`kept`, which keeps changing"),
        (hooking, "register_hook(torch.neg)", "runs Python in the backward pass"),
        (drawing_after_the_first_call, "random.uniform", "draws random numbers in Python"),
        (recomputing, "return checkpoint(", "recomputes activations"),
        (drawing_in_numpy, None, "draws random numbers from NumPy"),
        (drawing_privately, "self.generator.random", "`generator`, which keeps changing"),
    ],
)
def test_what_blocks_a_graph_is_named_and_runs_as_it_did(device, forward, line, deed, capsys):
    def make():
        parts = {"count": 0, "kept": [], "generator": np.random.default_rng(0)}
        return Workload(tiny.Function(forward, inner=tiny.mlp(), **parts), [], optimizer=sgd)

    with pytest.warns(UserWarning, match="cuda_graph can't replay the whole step"):
        effect = effect_on_steps(make, device)
    assert effect.startswith(f"no effect: {line_of(line) if line else ''}") and deed in effect
    assert capsys.readouterr().out.count("a step") == (2 * STEPS if forward is printing else 0)


def test_a_blocker_outside_the_model_leaves_the_model_its_graphs(device):
    def step(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return loss * 2 if loss.item() > 1 else loss

    effect = effect_on_steps(lambda: Workload(tiny.mlp(), [], step=step), device)
    assert effect.startswith(PASSES) and f"since {line_of('loss * 2 if')}" in effect


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (torch.optim.RMSprop, "RMSprop has no fused form"),
        (lambda parameters: sgd(parameters[2:]), "are not in the optimizer"),
    ],
)
def test_an_optimizer_that_cant_be_captured_runs_after_the_graphs(device, optimizer, reason):
    effect = effect_on_steps(lambda: Workload(tiny.mlp(), [], optimizer=optimizer), device)
    assert effect.startswith(PASSES) and reason in effect


def test_a_change_that_no_guard_sees_is_caught_by_comparing(device, monkeypatch):
    monkeypatch.setattr(replayer, "_LATER_COMPARISON", 8)
    large = np.ones(100_000)

    def make():
        large.fill(1)
        model = tiny.Function(lambda self, x: self.inner(x) * float(large[0]), inner=tiny.mlp())
        return Workload(model, [], optimizer=sgd)

    with pytest.warns(UserWarning, match="a replay gave other losses than the plain code"):
        effect_on_steps(make, device, lambda _, index: index == 10 and large.fill(3))


class Moving(nn.Module):
    """It keeps a moving average in a plain attribute, which changes its output."""

    def __init__(self, device):
        super().__init__()
        self.inner, self.other = tiny.mlp(), nn.Linear(8, 3)
        self.mean = torch.zeros(8, device=device)

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.3)
        x = F.dropout(x - self.mean, 0.2)
        return {"main": self.inner(x), "other": self.other(x), "sign": x > 0}


def accumulating(model, optimizer, index, x, y, seen):
    loss = F.cross_entropy(model(x)["main"], y)
    loss.backward()
    seen.append(model.inner[0].weight.grad)
    if index % 3 == 2:
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()


def clearing_late(model, optimizer, index, x, y, seen):
    output = model(x)
    seen += [
        output["main"],
        output["sign"],
        sum(p.grad.sum() for p in model.inner.parameters() if index),
    ]
    loss = F.cross_entropy(output["main"], y)
    optimizer.zero_grad(set_to_none=False)
    (loss if loss.item() < 1 else loss / 2).backward()
    optimizer.step()


def using_another_output_later(model, optimizer, index, x, y, seen):
    optimizer.zero_grad()
    F.cross_entropy(model(x)["main" if index < 12 else "other"], y).backward()
    optimizer.step()


def calling_twice(model, optimizer, index, x, y, seen):
    optimizer.zero_grad()
    (F.cross_entropy(model(x)["main"], y) + model(x.flip(0))["main"].square().mean()).backward()
    optimizer.step()


def going_backward_twice_later(model, optimizer, index, x, y, seen):
    optimizer.zero_grad()
    output = model(x)["main"]
    F.cross_entropy(output, y).backward(retain_graph=True)
    if index > 12:
        output.square().mean().backward()
    optimizer.step()


def going_backward_from_each_output_later(model, optimizer, index, x, y, seen):
    optimizer.zero_grad()
    output = model(x)
    for name in ("main", "other")[: 1 + (index > 12)]:
        F.cross_entropy(output[name], y).backward()
    optimizer.step()


def penalizing_gradients_later(model, optimizer, index, x, y, seen):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x.requires_grad_())["main"], y)
    if index > 12:
        loss = loss + 100 * torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    optimizer.step()
    seen.append(x.grad)


def validating(model, optimizer, index, x, y, seen):
    optimizer.zero_grad()
    with torch.autocast(x.device.type, torch.bfloat16):
        F.cross_entropy(model(x)["main"], y).backward()
    optimizer.step()
    if index % 4 == 3:
        seen.append(model.eval()(x)["main"].detach())
        model.train()


@pytest.mark.parametrize(
    "step",
    [
        accumulating,
        clearing_late,
        using_another_output_later,
        calling_twice,
        going_backward_twice_later,
        going_backward_from_each_output_later,
        penalizing_gradients_later,
        validating,
    ],
)
def test_a_scripts_habits_give_the_same_results(device, step, tmp_path):
    def loop(device):
        model, seen = Moving(device).to(device), []
        # With weight decay, a gradient of zeros is not the same as none.
        optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.5)
        for index, (x, y) in enumerate(data(device)):
            step(model, optimizer, index, x, y, seen)
        return seen, model.mean, dict(model.state_dict())

    effect = effect_on_loop(loop, device, tmp_path)
    assert effect.startswith(PASSES) and replays(effect) >= STEPS // 3


def test_a_script_that_has_to_leave_fp16_leaves_its_graph_too(device, tmp_path):
    def loop(device):
        model, outputs = tiny.mlp().to(device), []
        optimizer = sgd(model.parameters())
        for index, (x, y) in enumerate(data(device)):
            optimizer.zero_grad()
            outputs.append(model(x))
            F.cross_entropy(outputs[-1], y).backward()
            optimizer.step()
            if index == 10:
                torch.ones(1, requires_grad=True).retain_grad()
        return [torch.equal(each, each.half().float()) for each in outputs], outputs

    assert replays(effect_on_loop(loop, device, tmp_path, {"amp": "fp16"})) >= STEPS - 8


def test_both_models_of_a_gan_are_replayed(device, tmp_path):
    def loop(device):
        generator, critic = nn.Linear(4, 8).to(device), tiny.mlp().to(device)
        one, other = sgd(critic.parameters()), sgd(generator.parameters())
        for real, _ in data(device):
            fake = generator(torch.randn(8, 4, device=device))
            one.zero_grad()
            F.softplus(-critic(real)).mean().backward()
            F.softplus(critic(fake.detach())).mean().backward()
            one.step()
            other.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            other.step()
        return dict(generator.state_dict()), dict(critic.state_dict())

    assert replays(effect_on_loop(loop, device, tmp_path)) == 4 * STEPS - 9


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(8, 8), nn.Linear(8, 3)
        self.again, self.recurrent = self.first, nn.GRU(8, 8)
        self.listed, self.mean = [self.first.weight], None

    def forward(self, *inputs):
        return self.function(self, *inputs)


def averaging_lazily(self, x):
    if self.mean is None:
        self.mean = x.mean(0)
    else:
        self.mean.lerp_(x.mean(0), 0.3)
    return self.first(x - self.mean)


def with_hidden(self, x):
    return self.second(hidden := self.first(x)), hidden


def plainly(model, x):
    model(x).square().mean().backward()


def collecting(model, x):
    (model(x, extra := []).square().mean() + sum(extra)).backward()


def from_each_output(model, x):
    for output in model(x):
        output.square().mean().backward()


def hooking_an_output(model, x):
    output, hidden = model(x)
    hidden.register_hook(torch.neg)
    output.square().mean().backward()


def hooking_all_weights(model, x):
    for weight in model.parameters() if not model.first.weight._backward_hooks else ():
        weight.register_hook(torch.neg)
    plainly(model, x)


def evaluating_in_between(model, x):
    output = model.train()(x)
    model.eval()
    output.square().mean().backward()


@pytest.mark.parametrize(
    ("function", "use", "effect"),
    [
        (lambda m, x: m.again(m.first(x).tanh()), plainly, PASSES),
        (lambda m, x: m.second(m.recurrent(x[:, None])[0]), plainly, PASSES),
        (averaging_lazily, plainly, PASSES),
        (lambda m, x: x @ m.listed[0], plainly, "not among its parameters"),
        (lambda m, x: m.first(x.relu_()), plainly, "changes its input"),
        (lambda m, x, to: to.append(m.second(x).sum()) or m.first(x), collecting, "its input"),
        (lambda m, x: (m.first(x), m.second(x)), from_each_output, "more than once"),
        (with_hidden, hooking_an_output, "looks at the gradient"),
        (lambda m, x: m.first(x), hooking_all_weights, "gets no gradient has a hook"),
        (lambda m, x: m.first(F.dropout(x, 0.1, m.training)), evaluating_in_between, "between"),
    ],
)
def test_an_unusual_model_is_replayed_rightly_or_left_alone(
    device, function, use, effect, tmp_path
):
    def loop(device):
        model, batches = Model(function).to(device), data(device)
        optimizer = sgd(model.parameters())
        for x, _ in batches:
            optimizer.zero_grad()
            use(model, x)
            optimizer.step()
        return batches, dict(model.state_dict())

    assert effect in effect_on_loop(loop, device, tmp_path)


def test_a_model_that_the_script_drops_is_freed(device, tmp_path):
    def loop(device):
        models = []
        for _ in range(2):
            models.append(weakref.ref(model := tiny.mlp().to(device)))
            for x, _ in data(device):
                plainly(model, x)
        gc.collect()
        return [each() is None for each in models]

    assert replays(effect_on_loop(loop, device, tmp_path)) == 2 * (STEPS - 3)


def test_a_padded_hugging_face_model_is_replayed(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)

    def loop(device):
        model = transformers.BertForSequenceClassification(config).to(device)
        optimizer, losses = sgd(model.parameters()), []
        for _ in range(10):
            ids = torch.randint(50, (4, 16), device=device)
            mask = torch.arange(16, device=device) < torch.randint(2, 15, (4, 1), device=device)
            loss = model(input_ids=ids, attention_mask=mask.long(), labels=ids[:, 0] % 2).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, dict(model.state_dict())

    effect = effect_on_loop(loop, device, tmp_path)
    assert effect.startswith(PASSES) and replays(effect) >= 5


def test_train_gives_the_same_epochs(device):
    def epochs(recipe):
        seed()
        workload = Workload(tiny.mlp().to(device), data("cpu"))
        options = {"epochs": 2, "schedule": "cosine", "progress": False}
        return hotlap.train(workload, recipe=recipe, **options).to_dict()

    ours, plain = epochs("cuda_graph=on"), epochs(None)
    losses = ([epoch["loss"] for epoch in run["epochs"]] for run in (ours, plain))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    assert ours["effects"]["cuda_graph"].startswith(f"{WHOLE}, replayed in {2 * STEPS - 3} of")


def moving_a_constant(self, x):
    return self.inner(x) + torch.tensor([1.0, 2.0, 3.0], device=x.device)


def skipping_layers(self, x):
    return self.inner(x) if torch.rand(()) < 0.7 else self.inner(-x)


def synchronizing(self, x):
    torch._C._cuda_synchronize()  # which only CUDA itself notices
    return self.inner(F.dropout(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "line"),
    [
        (moving_a_constant, "torch.tensor([1.0, 2.0"),
        (skipping_layers, "torch.rand(()) <"),
        (synchronizing, "torch._C._cuda_synchronize()"),
    ],
)
def test_training_goes_on_after_a_capture_has_failed(forward, line):
    def make():
        return Workload(tiny.Function(forward, inner=tiny.mlp()), [], optimizer=sgd)

    assert effect_on_steps(make, "cuda").startswith(f"no effect: {line_of(line)}")
    assert effect_on_steps(lambda: Workload(Scaled(), []), "cuda").startswith(WHOLE)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [sgd, lambda weights: torch.optim.Adagrad(weights, 1e-3)])
def test_a_compiled_model_in_half_precision_is_replayed(optimizer):
    def make():
        return Workload(tiny.convnet(), [], optimizer=optimizer)

    def losses(recipe):
        (found, _), applied = stepped(make, "cuda", f"{also}{recipe}", shape=(3, 8, 8))
        return found, applied._runner.settings.read_back()

    also = "amp=bf16,channels_last=on,compile=on"
    (ours, effects), (plain, _) = losses(",cuda_graph=on"), losses("")
    torch.testing.assert_close(ours, plain, rtol=0.02, atol=0)
    assert replays(effects["cuda_graph"]) >= STEPS - 5
    assert effects["compile"].startswith("graphs: 1,")
