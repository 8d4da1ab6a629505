"""Every form of workload, target, data and weights."""

import argparse
import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

import hotlap
from hotlap import BadInput, Workload
from hotlap.data.generated import generated_images
from hotlap.data.images import NORMALIZATIONS, ImageDataset
from hotlap.knobs.registry import resolve
from hotlap.targets.models import freeze_backbone
from hotlap.targets.weights import load_weights

X, Y = torch.randn(4, 8), torch.tensor([0, 1, 2, 0])


class TwoInputs(nn.Linear):
    def forward(self, input, shift=0):
        return super().forward(input + shift)


class Indexed:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index], Y[index]


FORMS = {
    "one batch": lambda: (X, Y),
    "one batch from a loader": lambda: [X, Y],
    "list": lambda: [(X, Y), (X, Y)],
    "tuple of batches": lambda: ((X, Y), (X, Y)),
    "generator": lambda: ((X, Y) for _ in range(3)),
    "dataset": lambda: torch.utils.data.TensorDataset(X, Y),
    "anything indexed": Indexed,
    "loader": lambda: DataLoader(Indexed(), 4),
    "keyword inputs": lambda: ({"input": X / 2, "shift": X / 2}, Y),
    "several inputs": lambda: [((X / 2, X / 2), Y)],
    "flat inputs": lambda: [(X / 2, X / 2, Y)],
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_every_form_of_data_gives_the_same_step(make):
    plain = TwoInputs(8, 3)
    fast = hotlap.apply({}, Workload(copy.deepcopy(plain), make()))
    loss = F.cross_entropy(plain(X), Y)
    loss.backward()
    torch.optim.Adam(plain.parameters()).step()
    torch.testing.assert_close(fast.step(next(iter(fast.data))), loss)
    torch.testing.assert_close(fast.model.weight, plain.weight)


def test_a_dict_batch_uses_the_outputs_own_loss():
    class OwnLoss(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.multi_margin_loss(super().forward(x), labels)}

    model, batch = OwnLoss(8, 3), {"x": X, "labels": Y}
    expected = model(**batch)["loss"]
    assert hotlap.apply({}, Workload(model, batch)).step(batch) == expected


def test_unusual_workloads_can_be_compared():
    """A step of its own, a closure, lazy layers, weight norm and a generator, all at once."""

    def step(model, batch):
        return (model(batch["noisy"]) - batch["clean"]).square().mean()

    model = nn.Sequential(nn.LazyLinear(8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
    data = ({"noisy": X + index, "clean": X} for index in range(40))
    workload = Workload(
        model, data, optimizer=lambda p: torch.optim.LBFGS(p, max_iter=2), step=step
    )
    threads, fused = tiny.compare(workload, ["threads=2", "fused_optimizer=on"]).variants
    assert threads.speedup is not None, threads.reason
    assert "LBFGS has no fused form" in fused.reason
    assert len(list(workload.data)) == 40, "the generator's batches are not lost"


def test_a_scripted_model_can_be_compared():
    workload = Workload(torch.jit.script(tiny.convnet()), tiny.images())
    assert tiny.compare(workload, "channels_last=on").variants[0].speedup is not None


def test_a_model_from_main_without_a_guard_or_a_source_file():
    script = """
import torch, hotlap
SCALE = 2
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * SCALE
print("ran")
workload = hotlap.Workload(Net(4, 2), torch.ones(3, 4), loss=lambda output, _: output.sum())
print(hotlap.compare(workload, ["threads=1"], pairs=1).variants[0].check)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith("ran\noutputs, gradients and updates match")


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("resnet20", 272_474),
        ("resnet20-pad", 269_722),
        ("resnet18", 11_689_512 - 990 * 513),
        ("resnet50", 25_557_032 - 990 * 2049),
        ("torchvision:mobilenet_v3_large", 5_483_032 - 990 * 1281),
    ],
)
def test_built_in_models(target, parameters):
    workload = hotlap.load_workload(target, batch_size=2, device="cpu")
    assert sum(parameter.numel() for parameter in workload.model.parameters()) == parameters
    assert workload.model(next(iter(workload.data))[0]).shape == (2, 10)


def test_only_torchvision_targets_need_torchvision(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert next(iter(hotlap.load_workload("resnet20").data))[0].shape == (128, 3, 32, 32)
    with pytest.raises(BadInput, match="reinstall them together"):
        hotlap.load_workload("resnet18")


def test_the_generated_set_can_be_learned():
    images = generated_images()
    train, held_out = (
        split.images.reshape(len(split.labels), -1) for split in (images.train, images.held_out)
    )
    centres = np.stack([train[images.train.labels == label].mean(0) for label in range(10)])
    guesses = torch.cdist(torch.tensor(held_out).double(), torch.tensor(centres)).argmin(1)
    assert (guesses.numpy() == images.held_out.labels).mean() > 0.9


def test_the_pipeline_matches_torchvisions():
    from torchvision import transforms

    split, normalization = generated_images().train, NORMALIZATIONS["imagenet"]
    image = Image.fromarray(split.images[0])
    finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(*normalization)])
    resized, _ = ImageDataset(split, 48, normalization, augment=False)[0]
    torch.testing.assert_close(resized, finish(transforms.Resize(48)(image)))
    padded = finish(transforms.Pad(4)(image))
    crops = torch.stack([padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)])
    possible = torch.cat([crops, crops.flip(-1)]).flatten(1)
    augmented = ImageDataset(split, 32, normalization, augment=True)
    drawn = torch.stack([augmented[0][0] for _ in range(1500)]).flatten(1)
    distances, which = torch.cdist(drawn.double(), possible.double()).min(1)
    assert distances.max() < 1e-3
    assert len(which.unique()) == 162


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_no_code_from_a_weights_file_is_run():
    torch.save({"state_dict": Touches()}, "weights.pt")
    with pytest.raises(BadInput, match="could run any code"):
        load_weights(tiny.mlp(), Path("weights.pt"))
    assert not Path("touched").exists()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


SAVERS = {
    "plain": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda state, path: save_file(prefixed("module.", state), path),
    "wrapped twice": lambda state, path: torch.save(prefixed("_orig_mod.module.", state), path),
    "lightning": lambda state, path: torch.save({"state_dict": prefixed("model.", state)}, path),
    "with extras": lambda state, path: torch.save(
        {"model": state, "best": np.float64(0.9), "args": argparse.Namespace(lr=1), "epoch": 3},
        path,
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_weights_as_people_save_them(save):
    source, model = tiny.convnet(), tiny.convnet()
    save(source.state_dict(), "weights.bin")
    load_weights(model, Path("weights.bin"))
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_mismatched_weights_name_the_keys():
    state = tiny.mlp().state_dict()
    state["0.wieght"], state["2.bias"] = state.pop("0.weight"), torch.zeros(5)
    torch.save(state, "weights.pt")
    with pytest.raises(BadInput, match=r"\(5,\) in the file.*nearest name to 0.wieght is 0.weight"):
        load_weights(tiny.mlp(), Path("weights.pt"))


class WithExtraState(nn.Linear):
    note = "none"

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_a_modules_extra_state_is_loaded_too():
    saved, fresh = WithExtraState(2, 2), WithExtraState(2, 2)
    saved.note = "trained"
    torch.save(saved.state_dict(), "weights.pt")
    load_weights(fresh, Path("weights.pt"))
    assert fresh.note == "trained" and torch.equal(fresh.weight, saved.weight)


def test_held_out_data_keeps_to_the_samples_of_its_batch_sampler():
    inputs, labels = tiny.vectors(64).tensors
    labels[:48] = (labels[:48] + 1) % 3
    held_out = DataLoader(
        TensorDataset(inputs, labels), batch_sampler=BatchSampler(range(48, 64), 4, False)
    )
    workload = Workload(tiny.trained_mlp(), tiny.vectors(), val_data=held_out)
    result = tiny.compare(workload, "threads=1", mode="infer").to_dict()
    assert (result["metric_samples"], result["baseline"]["metric"]) == (16, 1.0)


def test_a_list_of_inputs_mask_and_target_is_one_batch():
    model = nn.Bilinear(8, 8, 3)
    batch = [torch.randn(4, 8), torch.ones(4, 8), torch.randint(3, (4,))]
    expected = F.cross_entropy(model(*batch[:2]), batch[2])
    fast = hotlap.apply("", Workload(model, batch))
    torch.testing.assert_close(fast.step(next(iter(fast.data))), expected)


def test_an_optimizer_in_the_place_of_the_loss_is_refused():
    model = tiny.mlp()
    with pytest.raises(BadInput, match="loss must be a function, not SGD"):
        Workload(model, tiny.vectors(), torch.optim.SGD(model.parameters()))


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("best").mkdir()
    Path("best/recipe.toml").write_text('channels_last = "on"')
    assert resolve("~/best") == {"channels_last": "on"}
    with pytest.raises(BadInput, match="weights file not found"):
        hotlap.load_workload("resnet20", weights="~nobody-has-this-name.pt")


def test_both_heads_of_a_distilled_model_stay_trainable():
    model = tiny.Function(
        lambda m, x: x, body=nn.Linear(2, 2), a=nn.Linear(2, 2), b=nn.Linear(2, 2)
    )
    model.get_classifier = lambda: (model.a, model.b)
    freeze_backbone(model)
    trained = {name[0:2] for name, each in model.named_parameters() if each.requires_grad}
    assert trained == {"a.", "b."}
