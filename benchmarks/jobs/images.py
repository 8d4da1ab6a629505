"""What the image jobs share: their options, their photos and their loops.

`python images.py DATA` makes the photos once, from DATA/tiny-imagenet-200. They are 64-pixel images
enlarged to 640×480 with some noise, which stands in for a camera's detail: a smooth JPEG would be
unduly quick to decode.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOS, CLASSES, EPOCHS = "enlarged-photos", 10, 10
PHOTOS_IN_A_CLASS = {"train": 100, "val": 10}


def options(samples, epochs=EPOCHS):
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--samples", type=int, default=samples, help="of the training set")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def part(dataset, count):
    """Evenly spaced, since a folder is sorted by class."""
    count = min(count, len(dataset))
    return torch.utils.data.Subset(dataset, [i * len(dataset) // count for i in range(count)])


def shuffled(dataset, batch_size, args):
    """The order has its own generator, so that other draws can't change it."""
    order = torch.Generator().manual_seed(args.seed)
    return DataLoader(dataset, batch_size, shuffle=True, generator=order)


def train_epoch(model, loader, optimizer):
    total = 0
    for images, labels in loader:
        loss = F.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    right = 0
    for images, labels in loader:
        right += (model(images.to(DEVICE)).argmax(1).cpu() == labels).sum().item()
    return right / len(loader.dataset)


def report(losses, held_out=None):
    print(f"mean loss {sum(losses) / len(losses):.6f}")
    if held_out is not None:
        print(f"held-out accuracy {held_out:.4f}")


def make_photos(data):
    if (data / PHOTOS).exists():
        return
    rng, unfinished = np.random.default_rng(0), data / f"{PHOTOS}.unfinished"
    for source in sorted((data / "tiny-imagenet-200" / "train").iterdir())[:CLASSES]:
        files = sorted(source.rglob("*.JPEG"))
        for split, count in PHOTOS_IN_A_CLASS.items():
            (folder := unfinished / split / source.name).mkdir(parents=True, exist_ok=True)
            taken, files = files[:count], files[count:]
            for file in taken:
                large = Image.open(file).convert("RGB").resize((640, 480), Image.BICUBIC)
                noisy = np.asarray(large) + rng.integers(-12, 13, (480, 640, 1), np.int16)
                photo = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
                photo.save(folder / f"{file.stem}.jpg", quality=90)
    unfinished.rename(data / PHOTOS)


if __name__ == "__main__":
    make_photos(Path(sys.argv[1]))
