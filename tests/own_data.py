"""Small data sets as users write them, and epochs of them with and without a recipe."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings


def photo(path, seed, size=(40, 30)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return Path(path)


def photos(count=12, size=(40, 30), kind="jpg"):
    return [photo(f"photos/{n % 2}/{n:03}.{kind}", n, size) for n in range(count)]


class Own(Dataset):
    """`read(path)` stands for the body of the user's `__getitem__`."""

    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index]), index


class Tuned:
    """As in a script, the recipe meets the loader anew in each epoch."""

    def __init__(self, **recipe):
        self.said = []
        context = Context("train", torch.device("cpu"), Path(), is_script=True)
        context.on_fall_back = lambda name, message: self.said.append(f"{name} {message}")
        self.settings = Settings(recipe, context)

    def knob(self, name):
        return next(knob for knob in self.settings.knobs if knob.name == name)

    def effect(self, name):
        return self.knob(name).read_back()


def epochs(dataset, tuned=None, count=3, before=lambda epoch: None, **options):
    """Every batch, and then what the generators give next."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    options = {"batch_size": 5, "shuffle": "sampler" not in options} | options
    loader, found = DataLoader(dataset, **options), []
    for epoch in range(count):
        before(epoch)
        found.append(list(tuned.settings.on_loader(loader) if tuned else loader))
    return found, torch.rand(1), random.random(), np.random.rand()


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def assert_unchanged(dataset, tuned, **options):
    assert_identical(epochs(dataset, tuned, **options), epochs(dataset, **options))
