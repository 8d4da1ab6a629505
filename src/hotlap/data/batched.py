"""The input pipeline of `ImageDataset`, done on a whole batch of bytes at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional as F
from torch.utils.data import Dataset

from hotlap.data.image_files import ImageFiles
from hotlap.data.images import ImageDataset

Batch = list[torch.Tensor]

_GREY_LEVELS = 2.5  # resizing rounds twice


class BatchedImages(Dataset[Any]):
    """For a DataLoader with `collate_fn=already_batched`, which keeps its sampler and workers."""

    def __init__(self, source: ImageDataset, device: torch.device) -> None:
        self.source, self._device = source, device
        # How far a value may be from the source's.
        self.rounding = _GREY_LEVELS * float((1 / (255 * source.std)).max())
        self._scale = (1 / (255 * source.std)).to(device)
        self._shift = (-source.mean / source.std).to(device)
        self._planes = self._load()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = np.asarray(indices)
        images = torch.from_numpy(self._planes.take(rows, axis=0)).to(self._device)
        if self.source.augment:
            images = _cropped_and_flipped(images)
        if images.shape[-1] != (size := self.source.size):
            # Only the CPU resizes bytes, and rounds as PIL does.
            images = images if self._device.type == "cpu" else images.float()
            images = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        pixels = images.to(torch.float32, memory_format=torch.contiguous_format)
        pixels.mul_(self._scale).add_(self._shift)
        return [pixels, torch.from_numpy(self.source.split.labels[rows])]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planes": None}  # a spawned worker maps the cache itself

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._planes = self._load()

    def _load(self) -> np.ndarray:
        images = self.source.split.images
        if isinstance(images, ImageFiles):
            return np.asarray(images.decoded())
        return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def already_batched(batch: Batch) -> Batch:
    return batch


def _cropped_and_flipped(images: torch.Tensor) -> torch.Tensor:
    """The flip comes first, which gives the same distribution: the padding is symmetric."""
    count, side = len(images), images.shape[-1]
    padding = side // 8
    top, left = torch.randint(2 * padding + 1, (2, count))
    flipped = (torch.rand(count) < 0.5).nonzero()[:, 0].to(images.device)
    images.index_copy_(0, flipped, images.index_select(0, flipped).flip(-1))
    return padded_windows(images, (padding, padding, "constant"), top, left, (side, side))


def padded_windows(
    images: torch.Tensor,
    padding: tuple[int, int, str],
    top: torch.Tensor,
    left: torch.Tensor,
    size: tuple[int, int],
) -> torch.Tensor:
    """A crop of each image of bytes. `padding` is rows, columns and NumPy's name for the way."""
    (count, channels, tall, wide), (height, width) = images.shape, size
    rows, columns, way = padding
    if way != "constant":
        for axis, length, margin in ((2, tall, rows), (3, wide, columns)):
            order = np.pad(np.arange(length), margin, way)  # type: ignore[call-overload]
            images = images.index_select(axis, torch.from_numpy(order).to(images.device))
        return padded_windows(images, (0, 0, "constant"), top, left, size)
    if images.device.type != "cpu":
        padded = F.pad(images, (columns, columns, rows, rows))
        return padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, top, left]
    # torch's indexing would go pixel by pixel. NumPy can take each row of pixels as one item.
    pixels = np.zeros((count, channels, tall + 2 * rows, wide + 2 * columns), np.uint8)
    inside = pixels[..., rows : rows + tall, columns : columns + wide].view(f"V{wide}")
    inside[:] = np.ascontiguousarray(images.numpy()).view(f"V{wide}")
    lines = sliding_window_view(pixels, width, axis=3).view(f"V{width}")[..., 0]
    windows = sliding_window_view(lines, height, axis=2)
    crops = np.ascontiguousarray(windows[np.arange(count), :, top.numpy(), left.numpy()])
    return torch.from_numpy(crops.view(np.uint8).reshape(count, channels, height, width))
