"""`hotlap.apply` in a loop of the user's own, against plain PyTorch."""

import copy
import io

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hotlap
from hotlap import Workload
from hotlap.knobs.plain_code import plain_code
from hotlap.knobs.registry import resolve
from hotlap.knobs.situation import Situation

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, eps=1e-4),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, eps=1e-4),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
}


def train(model, optimizer, batches):
    for inputs, target in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), target).backward()
        optimizer.step()


def through_a_file(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_fused_with_channels_last_from_existing_state_and_resumed_either_way(make):
    batches, plain = tiny.batches(tiny.images()), tiny.convnet()
    plain_optimizer = make(plain.parameters())
    train(plain, plain_optimizer, batches)
    model, optimizer = copy.deepcopy((plain, plain_optimizer))
    recipe = "channels_last=on,fused_optimizer=on"
    fast = hotlap.apply(recipe, Workload(model, batches, optimizer=optimizer))
    for each in ((plain, plain_optimizer), (fast.model, fast.optimizer)):
        train(*each, batches)
    assert fast._runner.settings.read_back()["fused_optimizer"] == "fused kernel"
    assert_same_weights(model, plain)

    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    assert not state["param_groups"][0]["fused"]
    resumed = tiny.convnet()
    resumed_optimizer = make(resumed.parameters())
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    resumed_optimizer.param_groups[0]["fused"] = True  # as a user of the plain lines would have
    optimizer.load_state_dict(through_a_file(plain_optimizer.state_dict()))
    for each in ((plain, plain_optimizer), (model, optimizer), (resumed, resumed_optimizer)):
        train(*each, batches)
    assert_same_weights(resumed, plain)
    assert_same_weights(model, plain)


class LateAndSparse(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table, self.late, self.calls = nn.Embedding(3, 3, sparse=sparse), nn.Linear(3, 3), 0

    def forward(self, x):
        self.calls += 1
        return self.late(self.table(x)) if self.calls > 2 else self.table(x)


@pytest.mark.parametrize("sparse", [False, True])
def test_fused_steps_aside_for_late_and_sparse_gradients(sparse):
    batches, plain = [(torch.randint(3, (4,)), torch.randint(3, (4,)))] * 5, LateAndSparse(sparse)
    workload = Workload(copy.deepcopy(plain), batches, optimizer=OPTIMIZERS["sgd"])
    fast = hotlap.apply({"fused_optimizer": True}, workload)
    train(plain, OPTIMIZERS["sgd"](plain.parameters()), batches)
    for batch in fast.data:
        fast.step(batch)
    assert_same_weights(fast.model, plain)


@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript_trains_the_users_model_and_validates_in_eval_mode(method):
    batches, plain = tiny.batches(tiny.images()), tiny.convnet()
    workload = Workload(copy.deepcopy(plain), batches, optimizer=OPTIMIZERS["sgd"])
    fast = hotlap.apply(f"torchscript={method}", workload)
    train(plain, OPTIMIZERS["sgd"](plain.parameters()), batches)
    train(fast.model, fast.optimizer, batches)
    assert_same_weights(workload.model, plain)
    inputs = batches[0][0]
    torch.testing.assert_close(fast.model.eval()(inputs), plain.eval()(inputs))


def test_amp_returns_fp32_and_copies_of_the_model_are_plain():
    model, inputs = tiny.mlp(), torch.randn(4, 8)
    expected = model(inputs)
    fast = hotlap.apply("amp=bf16", Workload(model, inputs))
    with torch.autocast("cpu", torch.bfloat16):
        by_hand = copy.deepcopy(model)(inputs).float()
    assert fast.model is model
    assert torch.equal(model(inputs), by_hand)
    assert not torch.equal(by_hand, expected)
    assert torch.equal(through_a_file(model)(inputs), expected)
    hotlap.apply({}, Workload(model, inputs))
    assert torch.equal(model(inputs), expected), "a second recipe replaces the first"


def test_fp16_scales_the_loss_so_that_small_gradients_survive():
    def tiny_loss(output, target):
        return 1e-7 * F.cross_entropy(output, target)

    batch = tiny.batches(tiny.vectors())[0]
    plain = tiny.mlp()
    fast = hotlap.apply("amp=fp16", Workload(copy.deepcopy(plain), batch, tiny_loss))
    fast.step(batch)
    tiny_loss(plain(batch[0]), batch[1]).backward()
    torch.testing.assert_close(
        fast.model[0].weight.grad, plain[0].weight.grad, rtol=0.02, atol=2e-11
    )


def test_channels_last_copes_with_conv3d_and_with_view_on_the_output():
    volume = hotlap.apply(
        "channels_last=on", Workload(nn.Conv3d(1, 2, 2), torch.ones(1, 1, 3, 3, 3))
    )
    assert volume.step(torch.ones(1, 1, 3, 3, 3)).isfinite()
    images = torch.ones(2, 3, 4, 4)
    fast = hotlap.apply("channels_last=on", Workload(nn.Conv2d(3, 5, 3), images))
    assert fast.model(images).view(2, -1).shape == (2, 20)


def test_loader_knobs_keep_the_sampler_and_leave_the_users_loader_alone():
    loader = DataLoader(range(10), 2, sampler=[9, 7, 5, 3, 1], collate_fn=tuple, num_workers=1)
    for recipe in ("batch_size=3,workers=2,prefetch=1", "batch_size=3,workers=0"):
        fast = hotlap.apply(recipe, Workload(tiny.mlp(), loader))
        assert list(fast.data) == [(9, 7, 5), (3, 1)]
    assert list(loader) == [(9, 7), (5, 3), (1,)]


def test_the_allocator_removes_page_faults():
    import subprocess
    import sys

    script = """
import resource, torch, hotlap
def faults():
    before = resource.getrusage(0).ru_minflt
    for _ in range(20): torch.ones(2**24)
    return resource.getrusage(0).ru_minflt - before
plain = faults()
hotlap.apply("allocator=on", hotlap.Workload(torch.nn.Linear(1, 1), []), mode="infer")
faults()
print(plain / max(faults(), 1))
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) > 3


def test_an_unavailable_setting_is_refused_before_anything_changes():
    model = tiny.convnet()
    with pytest.raises(hotlap.BadInput, match="choose one"):
        hotlap.apply("channels_last=on,compile=on,torchscript=trace", Workload(model, []))
    assert model[0].weight.is_contiguous()


@pytest.mark.parametrize(
    "recipe",
    ["channels_last=on,fused_optimizer=on,threads=1", "amp=bf16", "amp=fp16", "torchscript=script"],
)
def test_the_plain_lines_train_as_apply_does(recipe):
    batches, model = tiny.batches(tiny.images()), tiny.convnet()
    fast = hotlap.apply(recipe, Workload(copy.deepcopy(model), batches))
    for batch in batches:
        fast.step(batch)
    names = {"model": model, "loader": batches, "loss_fn": F.cross_entropy}
    names["optimizer"] = torch.optim.Adam(model.parameters())
    exec(plain_code(resolve(recipe), Situation(mode="train")), names)
    assert_same_weights(model, fast.model)


def test_the_plain_lines_make_the_loader():
    names = {"model": tiny.mlp(), "loader": DataLoader(tiny.vectors(), 4)}
    exec(plain_code(resolve("workers=1,prefetch=3"), Situation(mode="infer", batch_size=4)), names)
    loader = names["loader"]
    assert (loader.batch_size, loader.num_workers, loader.prefetch_factor) == (4, 1, 3)
    assert names["output"].shape == (4, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["train", "infer"])
def test_the_cuda_knobs_pass_their_checks(mode):
    variants = ["pin_memory=on", "cudnn_autotune=on", "tf32=on", "amp=fp16", "channels_last=on"]
    variants += ["compile=reduce-overhead", "device=cpu"]
    workload = Workload(tiny.convnet().cuda(), DataLoader(tiny.images(), 8))
    for row in tiny.compare(workload, variants, mode=mode).variants:
        assert row.speedup is not None, f"{row.name}: {row.reason}"
