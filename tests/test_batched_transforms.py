"""`pipeline=batched` on the user's own data sets gives what torchvision gives, bit for bit."""

import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from own_data import Own, Tuned, assert_identical, assert_unchanged, epochs, photo, photos
from PIL import Image
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info, random_split
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

from hotlap.data.fetching import pending, rules
from hotlap.errors import Rejected

MEAN, STD = (0.4, 0.5, 0.45), (0.2, 0.25, 0.3)
ARRAYS = list(np.random.default_rng(0).integers(256, size=(12, 16, 20, 3), dtype=np.uint8))


def floats(t):
    return [t.ToTensor()] if t is transforms else [t.ToImage(), t.ToDtype(torch.float32, True)]


def usual(t=transforms):
    crop, flip = t.RandomCrop(16, padding=4), t.RandomHorizontalFlip()
    return t.Compose([crop, flip, *floats(t), t.Normalize(MEAN, STD)])


def like_cifar(transform):
    return Own(ARRAYS, lambda array: transform(Image.fromarray(array)))


def batched():
    return Tuned(pipeline="batched")


WHOLE = {
    "usual": lambda t: [usual(t)],
    "flips first": lambda t: [
        *(t.RandomHorizontalFlip(), t.RandomVerticalFlip(0.7), t.RandomCrop((9, 12), (3, 1))),
        *floats(t),
    ],
    "reflected": lambda t: [t.RandomCrop(14, 3, padding_mode="reflect"), *floats(t)],
    "edge": lambda t: [t.Pad(2, padding_mode="edge"), t.RandomCrop(14), *floats(t)],
    "room on one side": lambda t: [t.RandomCrop(16), *floats(t)],
    "odd centre": lambda t: [t.RandomHorizontalFlip(), t.CenterCrop(11), *floats(t)],
    "as tensors": lambda t: [*floats(t), t.RandomCrop(15, 2), t.RandomHorizontalFlip()],
    "bytes": lambda t: [t.RandomHorizontalFlip(), t.PILToTensor()],
    "converted": lambda t: [t.PILToTensor(), t.ConvertImageDtype(torch.float32)],
    "grey": lambda t: [t.Grayscale(), t.RandomCrop(8), *floats(t), t.Normalize([0.5], [0.2])],
    "unknown first": lambda t: [t.RandomResizedCrop(20), t.ColorJitter(0.3), usual(t)],
    "resized as bytes": lambda t: [
        *(t.PILToTensor() if t is transforms else t.ToImage(), t.Resize(14), t.RandomCrop(12)),
        *(t.ConvertImageDtype(torch.float32), t.Normalize(MEAN, STD)),
    ],
    "erased": lambda t: [usual(t), t.RandomErasing()],
    "erased with noise": lambda t: [usual(t), t.RandomErasing(0.8, value="random")],
}
PARTLY = {
    "unknown last": lambda t: [usual(t), lambda x: x + torch.randn(1) * random.random()],
    "coloured padding": lambda t: [
        t.RandomHorizontalFlip(),
        t.RandomCrop(9, 2, fill=9),
        *floats(t),
    ],
    "uneven padding": lambda t: [t.Pad((1, 2, 3, 4)), *floats(t)],
    "uneven crop": lambda t: [t.RandomCrop(16, (1, 1, 2, 2)), *floats(t)],
    "padded twice": lambda t: [t.RandomCrop(9, 2), t.RandomCrop(9, 2), *floats(t)],
    "padded when normalised": lambda t: [*floats(t), t.Normalize(MEAN, STD), t.Pad(2)],
    "too small": lambda t: [t.RandomCrop(24, pad_if_needed=True), *floats(t)],
    "flipped when erased": lambda t: [usual(t), t.RandomErasing(), t.RandomHorizontalFlip()],
}


@pytest.mark.parametrize("t", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", WHOLE | PARTLY)
def test_batches_and_draws_are_torchvisions_own(name, t):
    tuned = batched()
    assert_unchanged(like_cifar(t.Compose((WHOLE | PARTLY)[name](t))), tuned)
    assert tuned.said == []
    assert name in PARTLY or tuned.effect("pipeline") == "whole batches, on cpu"


def test_a_scripts_batch_is_finished_on_the_device_that_it_is_moved_to(monkeypatch):
    tuned, dataset, places = batched(), like_cifar(usual()), []
    tuned.settings.context.device = torch.device("cuda")
    tuned.knob("pipeline").on_model(None)
    found, expected = (epochs(dataset, each, count=1) for each in (tuned, None))
    moved, edited, on_cpu = (batch[0] for batch in found[0][0])
    plain = [batch[0] for batch in expected[0][0]]

    def finished(drafts, device):
        places.append(device.type)
        return original(drafts, torch.device("cpu"))

    original = pending.finished
    monkeypatch.setattr(pending, "finished", finished)
    assert (len(moved), moved.shape, moved.device) == (5, plain[0].shape, plain[0].device)
    there = moved.to("meta", torch.float16, non_blocking=True)
    assert (type(there), there.dtype, there.is_meta) == (torch.Tensor, torch.float16, True)
    assert places == ["meta"]
    edited[0] += 1
    plain[1][0] += 1
    assert edited.to("meta").is_meta and "meta" not in places[1:]
    assert_identical([edited.clone(), pickle.loads(pickle.dumps(on_cpu))], plain[1:])
    assert_identical(found[1:], expected[1:])


def test_images_of_several_sizes_and_a_bare_to_tensor():
    for n in range(8):
        photo(f"photos/a/{n}.png", n, (20 + n % 3, 18 + n % 2))
    assert_unchanged(datasets.ImageFolder("photos", usual()), batched())
    assert_unchanged(like_cifar(transforms.ToTensor()), tuned := batched())
    assert "whole batches" in tuned.effect("pipeline")


def zeroed(x):
    x[:, :2] = 0
    return x


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("t", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "then",
    [
        *(zeroed, torch.tensor, torch.as_tensor, torch.FloatTensor, copy.deepcopy, np.asarray),
        lambda x: x.numpy(),
        lambda x: x.unsqueeze_(0),
        lambda x: torch.cat([x, x]),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: {"image": x, "more": [x, isinstance(x, tv_tensors.Image), torch.is_tensor(x)]},
        lambda x: x * 2 if random.random() < 0.5 else x,
    ],
)
def test_a_data_set_may_use_what_its_transform_returns(then, t):
    transform = usual(t)
    assert_unchanged(like_cifar(lambda image: then(transform(image))), batched())


@pytest.mark.parametrize("t", [transforms, v2], ids=["v1", "v2"])
def test_the_users_collate_function_gets_ordinary_tensors(t):
    def collate(samples):
        kinds.extend(type(sample.image) for sample, _ in samples)
        return [sample.image for sample, _ in samples]

    kinds, transform = [], usual(t)
    dataset = like_cifar(lambda image: SimpleNamespace(image=transform(image)))
    found, expected = (epochs(dataset, each, collate_fn=collate) for each in (batched(), None))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(set(kinds)) == 1


def test_changed_settings_subclasses_and_hooks_are_followed():
    class Never(transforms.RandomHorizontalFlip):
        def forward(self, image):
            return image

    def run(tuned):
        def change(epoch):
            transform.transforms[1].p = epoch / 2
            if epoch == 2:
                transform.transforms[1] = Never()
                transform.transforms[3].register_forward_hook(lambda *call: call[2] + 1)

        transform = usual()
        return epochs(like_cifar(transform), tuned, before=change)

    assert_identical(run(batched()), run(None))


def test_settings_that_change_from_sample_to_sample():
    def read(image):
        transform.transforms[-1].mean[0] = random.random()
        transform.transforms[1].p = random.randrange(2)
        return transform(image)

    transform = usual()
    transform.transforms[-1].mean = list(MEAN)
    assert_unchanged(like_cifar(read), batched())


def test_an_array_that_is_reused_for_each_sample():
    def read(array):
        buffer[:] = array
        return transform(Image.fromarray(buffer))

    buffer, transform = ARRAYS[0].copy(), usual()
    assert_unchanged(Own(ARRAYS, read), batched())


def test_a_rule_that_is_wrong_gives_way_once_and_fails_the_check(monkeypatch):
    monkeypatch.setattr(rules, "_die", lambda sides: int)
    assert_unchanged(like_cifar(usual()), tuned := batched())
    assert len(tuned.said) == 1 and "gives way to torchvision" in tuned.said[0]
    assert tuned.effect("pipeline").startswith("no effect")
    with pytest.raises(Rejected, match="another result"):
        tuned.knob("pipeline").check()


def test_workers_see_their_own_data_set_and_draw_what_they_drew():
    def start(worker):
        assert type(get_worker_info().dataset) is datasets.ImageFolder

    photos()
    dataset = datasets.ImageFolder("photos", v2.Compose([v2.Resize(20), usual(v2)]))
    tuned = Tuned(pipeline="batched", cache="on")
    assert_unchanged(dataset, tuned, count=2, num_workers=2, worker_init_fn=start)
    assert "whole batches" in tuned.effect("pipeline")
    assert "identical in a batch" in tuned.knob("pipeline").check()


def tensors():
    images = torch.randn(14, 4, 4, 3).permute(0, 3, 1, 2)
    return TensorDataset(images, torch.randn(5, 14).T, torch.arange(14))


@pytest.mark.parametrize(
    "part",
    [
        lambda whole: whole,
        lambda whole: random_split(whole, [9, 5])[0],
        lambda whole: Subset(Subset(whole, torch.arange(13, 2, -1)), np.array([3, -1, 3, 0])),
    ],
)
def test_tensors_are_indexed_once_in_the_samplers_order(part):
    assert_unchanged(part(tensors()), tuned := batched())
    assert tuned.effect("pipeline") == "tensors are indexed once for each batch"


def test_subclasses_and_collate_functions_of_tensors_run_as_they_are():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return [2 * each for each in super().__getitem__(index)]

    tuned = batched()
    assert_unchanged(Subset(Doubled(*tensors().tensors), range(9)), tuned)
    assert_unchanged(tensors(), tuned, collate_fn=lambda samples: default_collate(samples[::-1]))
    assert_unchanged(tensors(), tuned, batch_size=None)
    assert tuned.effect("pipeline").startswith("no effect")


@pytest.mark.parametrize("later", [v2.Normalize(MEAN, STD), v2.Compose([v2.Resize(8)])])
def test_another_transform_after_the_batched_one(later):
    first = v2.Compose(floats(v2))
    assert_unchanged(like_cifar(lambda image: later(first(image))), batched(), count=1)
