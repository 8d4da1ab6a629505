"""Unmodified scripts in fp16, against loops that use a GradScaler by hand."""

import copy
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import tiny
import torch
from script_texts import script
from torch import nn
from torch.utils.checkpoint import checkpoint

from hotlap.knobs.situation import Situation
from hotlap.pytorch.places import Place
from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment
from hotlap.scripts.edits import script_edits
from hotlap.scripts.landmarks import Landmarks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY = 1e-8  # as a factor of the loss, it takes every gradient below fp16's smallest number


@contextmanager
def in_fp16(**more):
    applier = Applier({"amp": "fp16", **more}, "train", Path.cwd(), pytest.fail)
    applier.said = []
    applier.on_left_alone = lambda name, reason: applier.said.append(reason)
    with ExitStack() as stack:
        Attachment(applier).attach(stack)
        yield applier


def net(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)


def autocast_call(model, x):
    with torch.autocast(x.device.type, torch.float16):
        return model(x).float()


def gradients(model):
    return [parameter.grad.clone() for parameter in model.parameters()]


def assert_near(ours, expected):
    for found, wanted in zip(ours, expected, strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("style", ["plain", "closure", "fused"])
def test_it_trains_exactly_as_a_scaler_by_hand_does(style, device):
    """With accumulation, clipping, two optimizers, underflow, and overflow in either pass."""
    factors = [(0.1, 0.1), (1e4, 0.1), (TINY, TINY), (0.1, 1e4), (0.1, 0.1), (0.1, 0.1)]
    x = torch.randn(6, 2, 5, 4, device=device)

    def made(fused=None):
        model = net(device)
        first = torch.optim.AdamW(model[0].parameters(), 0.01, fused=fused)
        return model, first, torch.optim.SGD(model[2].parameters(), 0.1, 0.9, fused=fused)

    expected, *optimizers = made(fused=style == "fused" or None)
    scaler, seen_by_hand = torch.amp.GradScaler(device), []
    for pair, batches in zip(factors, x, strict=True):
        expected.zero_grad()
        for factor, batch in zip(pair, batches, strict=True):
            scaler.scale(autocast_call(expected, batch).square().mean() * factor).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        seen_by_hand.append(gradients(expected))
        nn.utils.clip_grad_value_(expected.parameters(), 0.02)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

    with in_fp16(**{"fused_optimizer": "on"} if style == "fused" else {}) as applier:
        model, first, second = made()
        seen = []
        for pair, batches in zip(factors, x, strict=True):

            def closure(pair=pair, batches=batches):
                model.zero_grad()
                for factor, batch in zip(pair, batches, strict=True):
                    (model(batch).square().mean() * factor).backward()
                seen.append(gradients(model))
                nn.utils.clip_grad_value_(model.parameters(), 0.02)

            first.step(closure) if style == "closure" else (closure(), first.step())
            second.step()

    assert applier.context.scaler.get_scale() == scaler.get_scale() == 2**14
    assert first.state[model[0].weight]["step"] == 4
    assert all(gradient.count_nonzero() for gradient in seen[2])
    for step in (0, 2, 4, 5):
        torch.testing.assert_close(seen[step], seen_by_hand[step], rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert (applier.settings.read_back()["amp"][:11], applier.said) == ("ran in fp16", [])


def test_the_tiny_loss_does_underflow_without_scaling():
    model = net()
    (autocast_call(model, torch.randn(5, 4)).square().mean() * TINY).backward()
    assert not any(gradient.count_nonzero() for gradient in gradients(model))


@pytest.mark.parametrize("device", DEVICES)
def test_leaves_outside_the_optimizer_and_hooks_get_true_gradients(device):
    def run():
        model, hooked = net(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x, hidden = (torch.randn(5, 4, device=device, requires_grad=True) for _ in range(2))
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-7, 1e-7))
        for _ in range(2):
            output = checkpoint(lambda x: model(x + hidden), x, use_reentrant=True)
            output.register_hook(lambda gradient: hooked.append(gradient.clone()))
            torch.autograd.backward(tensors=[output], grad_tensors=[torch.full_like(output, 1e-7)])
        optimizer.step()
        return [x.grad, hidden.grad, *hooked, *gradients(model)]

    expected = run()
    with in_fp16() as applier:
        found = run()
    assert_near(found, expected)
    assert not (applier.said or torch.equal(found[0], expected[0]))


def test_an_overflow_harms_neither_a_leaf_updated_by_hand_nor_later_steps():
    class Careless(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad

    with in_fp16() as applier:
        model, shift = net(), torch.zeros(4, requires_grad=True)
        optimizer, moved = Careless(model.parameters(), {}), []
        for factor in (1e4, 0.1, 0.1):
            before = model[0].weight.clone()
            (model(torch.randn(5, 4) + shift).square().mean() * factor).backward()
            optimizer.step()
            shift.data -= shift.grad
            for leaf in (shift, *model.parameters()):
                leaf.grad *= 0
            moved.append(not torch.equal(before, model[0].weight))
    assert moved == [False, True, True]
    assert shift.isfinite().all() and shift.count_nonzero() == 4
    assert applier.context.scaler.get_scale() == 2**15


def test_sparse_gradients_accumulate():
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for indices in ([1, 1, 4], [4, 2]):
            (model(torch.tensor(indices)).square().mean() * 1e-6).backward()
        optimizer.step()
        return [gradient.to_dense() for gradient in gradients(model)]

    expected = run()
    with in_fp16():
        assert_near(run(), expected)


STEP = "loss().backward(); optimizer.step()"
SGD = "optimizer = torch.optim.SGD(model.parameters(), 0.1)"


@pytest.mark.parametrize(
    ("setup", "step", "reason", "steps_in_fp16"),
    [
        ("", "loss().backward(); model[0].weight.data -= model[0].weight.grad", "no optimizer", 0),
        (
            "optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)",
            "optimizer.step(lambda: (value := loss()).backward() or value)",
            "LBFGS",
            0,
        ),
        (SGD, f"with torch.autocast('cpu', torch.bfloat16): {STEP}", "itself", 0),
        (f"{SGD}; model[2].register_full_backward_hook(print)", "loss()", "hook", 0),
        (
            f"{SGD}; scaler = torch.amp.GradScaler('cpu', 8.0)",
            "scaler.scale(loss()).backward(); scaler.step(optimizer); scaler.update()",
            "GradScaler of its own",
            1,
        ),
        (SGD, "torch.autograd.grad(loss(), model[0].weight)", "calls grad", 1),
        (SGD, "loss().backward(create_graph=True); optimizer.step()", "differentiates", 1),
        (SGD, "(loss() * torch.inf).backward(); optimizer.step()", "30 times in a row", 31),
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_cant_be_scaled_goes_on_in_fp32_with_one_reason(setup, step, reason, steps_in_fp16):
    with in_fp16() as applier:
        model, dtypes = net(), []
        model[0].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
        names = {"torch": torch, "model": model, "loss": lambda: model(torch.ones(2, 4)).mean()}
        exec(setup, names)
        for _ in range(steps_in_fp16 + 2):
            model.zero_grad()
            exec(step, names)
    (said,) = applier.said
    assert reason in said
    assert applier.settings.read_back() == {"amp": f"no effect: {said}"}
    assert dtypes.count(torch.float16) == steps_in_fp16


def test_a_call_before_the_optimizer_is_made_does_not_rule_it_out():
    with in_fp16() as applier:
        model = net()
        model(torch.ones(1, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.step()  # as people do to quieten a scheduler
        model(torch.ones(1, 4)).mean().backward()
    assert applier.settings.read_back()["amp"].startswith("ran in fp16")
    assert applier.context.scaler.is_enabled()


@pytest.mark.parametrize("device", DEVICES)
def test_the_check_replays_with_the_scaler(device):
    """Without the scaler the replayed gradients would all be zero, and the variant rejected."""
    target = script(f"""
    model.to("{device}")
    for x, y in DataLoader(data, 8):
        optimizer.zero_grad()
        (criterion(model(x.to("{device}")), y.to("{device}")) * {TINY}).backward()
        optimizer.step()
    """)
    (row,) = tiny.compare(target, "amp=fp16").variants
    assert "mean loss over" in row.check, row.reason
    assert row.effects["amp"].startswith("ran in fp16")


def test_the_lines_to_change_train_as_the_recipe_does():
    lines = ["y = model(x)", "(y.float().square().mean() * factor).backward()", "sgd.step()"]
    call, backward, update = (Place("train.py", n, text) for n, text in enumerate(lines))
    found = Landmarks(None, None, {"model": call}, (backward,), (update,))
    text = script_edits({"amp": "fp16"}, Situation(mode="train"), found)
    forward, make_scaler, *rest = text.split("\n\n")

    def train(setup, body):
        model = net()
        names = {"torch": torch, "model": model, "x": torch.randn(5, 4)}
        names["sgd"] = torch.optim.SGD(model.parameters(), 1e5)
        exec(setup, names)
        for names["factor"] in (1e4, TINY, TINY):
            model.zero_grad()
            exec("\n".join(body), names)
        return copy.deepcopy(model.state_dict())

    edited = train(make_scaler, [forward, *rest])
    with in_fp16():
        torch.testing.assert_close(train("", lines), edited, rtol=0, atol=0)
    assert not torch.equal(edited["0.weight"], net()[0].weight)
