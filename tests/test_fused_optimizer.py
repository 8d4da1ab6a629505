"""The fused optimizer knob beside a GradScaler, and with closures."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import hotlap
from hotlap import Workload
from hotlap.scripts.applier import Applier
from hotlap.scripts.attachment import Attachment


def attached(stack, value, folder):
    applier = Applier({"fused_optimizer": value}, "train", folder, pytest.fail)
    Attachment(applier).attach(stack)
    return applier


@pytest.mark.parametrize("overflow_at", [0, 2])
def test_off_in_a_script_with_a_fused_optimizer_and_a_scaler(overflow_at, tmp_path):
    def train():
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
        # A large epsilon, so that Adam's update shows the size of the gradients.
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1.0, fused=True)
        for step in range(4):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            scaler.scale(loss * (torch.inf if step == overflow_at else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.weight, optimizer.state[model.weight]["step"], scaler.get_scale()

    expected = train()
    with ExitStack() as stack:
        applier = attached(stack, "off", tmp_path)
        torch.testing.assert_close(train(), expected)
    assert applier.settings.read_back() == {"fused_optimizer": "unfused kernels"}


def test_off_in_a_workload_with_a_fused_optimizer_and_fp16():
    model, batch = nn.Linear(4, 2), (torch.randn(8, 4), torch.randint(2, (8,)))
    weights = []
    for recipe, fused in (("amp=fp16,fused_optimizer=off", True), ("amp=fp16", False)):
        own = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(own.parameters(), 0.1, eps=1.0, fused=fused)
        fast = hotlap.apply(recipe, Workload(own, [batch], optimizer=optimizer))
        for _ in range(4):
            fast.step(batch)
        weights.append(own.weight)
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], model.weight)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(("sparse", "effect"), [(True, "sparse"), (False, "fused kernel")])
def test_guards_see_the_gradients_of_a_closure(sparse, effect, by_name, tmp_path):
    def train():
        torch.manual_seed(0)
        model = nn.Embedding(6, 3, sparse=sparse)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def closure():
            loss = model(torch.tensor([1, 4])).square().sum()
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.zero_grad()
            loss = optimizer.step(closure=closure) if by_name else optimizer.step(closure)
        return model.weight, loss, optimizer.param_groups[0]["fused"]

    expected = train()
    with ExitStack() as stack:
        applier = attached(stack, "on", tmp_path)
        torch.testing.assert_close(train(), expected)
    assert effect in applier.settings.read_back()["fused_optimizer"]
