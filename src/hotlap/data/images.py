"""Labelled images in memory, and the usual per-image input pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from hotlap.data.image_files import ImageFiles
from hotlap.errors import BadInput, unknown

Triple = tuple[float, float, float]

NORMALIZATIONS: dict[str, tuple[Triple, Triple]] = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}


_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Split:
    images: NDArray[np.uint8] | ImageFiles  # samples × side × side × RGB
    labels: NDArray[np.int64]

    def take(self, indices: NDArray[np.int64]) -> "Split":
        indices = np.sort(indices)
        return Split(self.images.take(indices, axis=0), self.labels[indices])

    def mixed_order(self, seed: int) -> NDArray[np.int64]:
        """A shuffle in which every stretch holds the classes in about their overall shares."""
        shuffled = np.random.default_rng(abs(seed)).permutation(len(self.labels))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        sizes = np.bincount(self.labels)
        places = np.concatenate([np.arange(size) / max(size, 1) for size in sizes])
        return by_class[np.argsort(places, kind="stable")]


@dataclass(frozen=True)
class ImageData:
    name: str
    train: Split
    held_out: Split
    classes: Sequence[str]
    generated: bool = False

    def subset(self, count: int, seed: int) -> "ImageData":
        """At most `count` samples of each split."""
        train, held_out = (s.take(s.mixed_order(seed)[:count]) for s in (self.train, self.held_out))
        return replace(self, name=f"a subset of {self.name}", train=train, held_out=held_out)


def split_by_seed(everything: Split, seed: int) -> tuple[Split, Split]:
    order = everything.mixed_order(seed)
    held_out = max(1, round(_HELD_OUT_SHARE * len(order)))
    return everything.take(order[:-held_out]), everything.take(order[-held_out:])


def parse_normalization(text: str) -> tuple[Triple, Triple]:
    """A name from NORMALIZATIONS, or three means and three standard deviations."""
    if "," not in text:
        if text.lower() not in NORMALIZATIONS:
            raise unknown("normalization", text, NORMALIZATIONS)
        return NORMALIZATIONS[text.lower()]
    try:
        r, g, b, r_std, g_std, b_std = map(float, text.split(","))
    except ValueError:
        raise BadInput(f"--normalize takes three means and three deviations: {text!r}") from None
    if not np.isfinite([r, g, b, r_std, g_std, b_std]).all():
        raise BadInput(f"--normalize needs finite numbers: {text!r}")
    if min(r_std, g_std, b_std) <= 0:
        raise BadInput(f"--normalize needs standard deviations above zero: {text!r}")
    return (r, g, b), (r_std, g_std, b_std)


class ImageDataset(Dataset[tuple[torch.Tensor, int]]):
    """Pad, crop and flip at random; resize; normalise. One PIL image at a time, as torchvision."""

    def __init__(
        self, split: Split, size: int, normalization: tuple[Triple, Triple], augment: bool
    ) -> None:
        self.split = split
        self.size = size
        self.mean, self.std = (torch.tensor(values).view(3, 1, 1) for values in normalization)
        self.augment = augment

    def __len__(self) -> int:
        return len(self.split.labels)

    def decoding_seconds(self) -> float:
        images = self.split.images
        return images.decoding_seconds() if isinstance(images, ImageFiles) else 0.0

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.fromarray(self.split.images[index])
        if self.augment:
            width, height = image.size
            padding = width // 8
            left, top = torch.randint(2 * padding + 1, (2,)).tolist()
            image = ImageOps.expand(image, padding).crop((left, top, left + width, top + height))
            if torch.rand(1).item() < 0.5:
                image = ImageOps.mirror(image)
        if image.size != (self.size, self.size):
            image = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div(255).sub_(self.mean).div_(self.std), int(self.split.labels[index])
