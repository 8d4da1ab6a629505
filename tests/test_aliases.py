"""Views that a job holds of its weights, gradients and optimizer state outlast every knob."""

import copy
import zlib

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import hotlap
from hotlap import Workload
from hotlap.knobs.layers.layout import ChannelsLast
from hotlap.pytorch.aliases import link_cut_by
from hotlap.pytorch.weight_watch import WeightWatch

LAYER_KNOBS = ["channels_last=on", "dead_taps=on", "depthwise=on"]


def flat_loop(model, optimizer, batches, apply):
    """Takes views before and after `apply`, and trains through them. Returns what they saw."""
    weights = list(model.parameters())
    early = list(model.state_dict().values())
    bucket = torch.full((sum(each.numel() for each in weights),), 0.01)
    for each, piece in zip(weights, bucket.split([w.numel() for w in weights]), strict=True):
        each.grad = piece.view_as(each)
    optimizer.step()
    moments = [state["exp_avg"].numpy() for state in optimizer.state.values()]
    apply()
    late = [each.data.view(-1) for each in weights]
    for inputs, target in batches:
        nn.functional.cross_entropy(model(inputs), target).backward()
        bucket.clamp_(-0.02, 0.02)
        optimizer.step()
        bucket.zero_()
        for state in optimizer.state_dict()["state"].values():
            state["exp_avg_sq"].flatten()[::2] *= 2
    return early, late, moments


def test_views_from_before_and_after_apply_follow_the_training():
    batches, models = tiny.batches(tiny.images()), [tiny.convnet()]
    models.append(copy.deepcopy(models[0]))
    plain, ours = (torch.optim.Adam(each.parameters(), 0.01, eps=0.01) for each in models)
    workload, applied = Workload(models[1], batches, optimizer=ours), []
    recipe = "channels_last=on,fused_optimizer=on"
    torch.testing.assert_close(
        flat_loop(models[1], ours, batches, lambda: applied.append(hotlap.apply(recipe, workload))),
        flat_loop(models[0], plain, batches, lambda: None),
    )
    assert applied[0]._runner.settings.read_back() == {
        "channels_last": "feature maps converted",
        "fused_optimizer": "fused kernel",
    }


def with_gaps(model):
    model.weight.data = torch.randn(3, 16)[:, ::2]


def with_transposed_gradient(model):
    model.weight.grad = torch.zeros(8, 3).T


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("prepare", [with_gaps, with_transposed_gradient])
def test_fused_leaves_other_layouts_alone_and_says_so(prepare):
    def train(recipe):
        torch.manual_seed(0)
        prepare(model := nn.Linear(8, 3))
        held, inputs = model.weight.grad, torch.randn(4, 8)
        optimizer = hotlap.apply(recipe, Workload(model, [inputs])).optimizer
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(inputs).square().sum().backward()
            optimizer.step()
        return model.weight, held

    with pytest.warns(UserWarning, match="leaves a group unfused") as said:
        torch.testing.assert_close(train("fused_optimizer=on"), train(""))
    assert sum("unfused" in str(each.message) for each in said) == 1


def tiny_maps():
    return nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 5, padding=2, groups=4)
    )


@pytest.mark.parametrize("recipe", LAYER_KNOBS)
def test_gradients_that_the_job_asks_for_can_be_viewed_flat(recipe):
    def gradients(model):
        model.requires_grad_()
        found = torch.autograd.grad(model(inputs).square().sum(), [inputs, *model.parameters()])
        return [each.view(-1) for each in found]

    plain, inputs = tiny_maps(), torch.randn(8, 4, 2, 2, requires_grad=True)
    model = copy.deepcopy(plain)
    model[0].weight.register_hook(lambda gradient: gradient.view(-1).view_as(gradient))
    model[2].requires_grad_(False)
    hotlap.apply(recipe, Workload(model, [inputs]))
    assert not model[2].weight.requires_grad
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("recipe", LAYER_KNOBS)
def test_checkpoints_and_torch_func_still_work(recipe):
    def gradients(model):
        model(inputs).square().sum().backward()
        by_input = torch.func.grad(lambda x: model.inner(x).sum())(inputs)
        return [each.grad for each in model.parameters()], by_input

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)

    plain, inputs = tiny.Function(forward, inner=tiny_maps()), torch.randn(8, 4, 2, 2)
    model = copy.deepcopy(plain)
    for each in (model, model.inner):
        hotlap.apply(recipe, Workload(each, [inputs]))
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    ("first", "shape"),
    [
        (nn.Conv2d(1, 4, 3), (2, 1, 6, 6)),
        (nn.Sequential(nn.Unflatten(1, (3, 2, 2)), nn.ConvTranspose2d(3, 4, 3)), (2, 12)),
    ],
)
def test_channels_last_reaches_grey_images_and_maps_made_from_vectors(first, shape):
    model, layouts = nn.Sequential(first, nn.Tanh()), []
    model[1].register_forward_pre_hook(lambda _, args: layouts.append(args[0].stride(1)))
    fast = hotlap.apply("channels_last=on", Workload(model, [torch.randn(shape)]), mode="infer")
    assert all(fast.step(torch.randn(shape)).is_contiguous() for _ in range(2))
    assert layouts == [1, 1]


def test_channels_last_passes_on_what_a_model_writes_to_its_input():
    model = tiny.Before(lambda _, x: x.add_(1), tiny.convnet())
    memory = torch.zeros(2, 3, 4, 4)
    hotlap.apply("channels_last=on", Workload(model, [memory]), mode="infer").step(memory)
    assert memory.eq(1).all()


def move(tensor):
    tensor.data = tensor.data.clone()


def transpose(tensor):
    tensor.data = tensor.data.T.contiguous().T


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda model, state: move(model.weight), "moves `weight`"),
        (lambda model, state: move(model.bias), None),
        (lambda model, state: model.weight.data.mul_(2), None),
        (lambda model, state: transpose(model.weight.grad), "strides of the gradient of `weight`"),
        (lambda model, state: model.zero_grad(), "drops the gradient"),
        (lambda model, state: state.update(copy.deepcopy(state)), "the optimizer's `step`"),
    ],
)
def test_a_cut_link_is_named(change, said):
    model = nn.Linear(3, 2)
    optimizer, view = torch.optim.Adam(model.parameters()), model.weight.detach().numpy()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    owner = optimizer if said and "optimizer" in said else model
    cut = link_cut_by(lambda: change(model, optimizer.state[model.weight]), owner)
    assert said in cut if said else cut is None
    del view


def with_a_faulty_knob():
    ChannelsLast.on_model = lambda self, model: move(model[0].weight)
    model = tiny.convnet()
    model.views = list(model.state_dict().values())
    return Workload(model, tiny.images())


def test_a_trial_rejects_a_knob_that_cuts_a_link():
    (row,) = tiny.compare("test_aliases:with_a_faulty_knob", "channels_last=on").variants
    assert row.verdict == "rejected"
    assert "channels_last moves `0.weight` away from a view" in row.reason


def flat_mlp():
    model = tiny.mlp()
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    return model


def mapped_mlp():
    save_file((model := tiny.mlp()).state_dict(), "weights.safetensors")
    model.load_state_dict(load_file("weights.safetensors"), assign=True)
    return model


def watch_of(model):
    return WeightWatch(dict(model.named_parameters()))


@pytest.mark.parametrize("make", [tiny.mlp, flat_mlp, mapped_mlp])
@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.load_state_dict(nn.Linear(16, 3).state_dict()),
        lambda layer: layer.weight.data[1, 5].zero_(),
        lambda layer: setattr(layer.weight, "data", torch.ones(3, 16)),
        lambda layer: setattr(layer.weight, "data", layer.weight.data[:2]),
        lambda layer: layer.weight.detach().numpy().fill(0),
    ],
)
def test_every_way_of_editing_a_frozen_weight_is_noticed(edit, make):
    watch = watch_of(model := make())
    assert not watch.change()
    edit(model[2])
    watch_of(model[2])  # of another model, which shares this layer
    assert "`2.weight` has changed" in watch.change()


@pytest.mark.parametrize("make", [tiny.mlp, mapped_mlp])
def test_weights_are_read_again_only_after_something_could_have_written(make, monkeypatch):
    watch, read = watch_of(model := make()), []
    monkeypatch.setattr(zlib, "crc32", lambda data, real=zlib.crc32: read.append(1) or real(data))
    model(torch.ones(8))
    assert (watch.change(), len(read)) == ("", 0)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert (watch.change(), watch.change(), len(read)) == ("", "", 4)


def viewed_by_numpy(values):
    return (tensor := values.clone()), tensor.numpy()


def made_by_numpy(values):
    return torch.from_numpy(array := values.numpy()), array


def mapped_by_numpy(values):
    np.save(path := f"{len(values)}.npy", values.numpy())
    return torch.from_numpy(array := np.load(path, mmap_mode="c")), array


def mapped_and_viewed(values):
    save_file({"weight": values}, path := f"{len(values)}.safetensors")
    return (tensor := load_file(path)["weight"].data), tensor.numpy()


@pytest.mark.parametrize(
    "share", [viewed_by_numpy, made_by_numpy, mapped_by_numpy, mapped_and_viewed]
)
def test_memory_that_numpy_can_write_keeps_its_link_and_is_never_taken_for_constant(share):
    tensor, array = share(torch.ones(100))
    watch = WeightWatch({"small": tensor})
    assert (watch.obstacle(), watch.change()) == ("", "")
    array[7] = 0
    assert (tensor[7], watch.change()) == (0, "`small` has changed")
    tensor, array = share(torch.ones(10**6))
    watch = WeightWatch({"large": tensor})
    assert "`large` may share its memory with NumPy" in watch.obstacle(call_seconds=0.001)
    assert not watch.obstacle(call_seconds=1)


def test_a_view_that_numpy_takes_later_is_followed():
    watch = watch_of(model := tiny.mlp())
    array = model[0].weight.detach().numpy()
    assert not watch.change()
    array[1, 1] += 1
    assert watch.change()
