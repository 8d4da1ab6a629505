"""A generated, CIFAR-shaped data set that a network can learn, for runs without real data."""

import numpy as np

from hotlap.data.images import ImageData, Split

_SIDE = 32
_TRAIN, _HELD_OUT = 5120, 1024


def generated_images(classes: int = 10) -> ImageData:
    """Each class is a coloured grid pattern under noise. Flips and shifts keep its class."""
    rng = np.random.default_rng(0)
    position = np.linspace(-np.pi, np.pi, _SIDE)
    rows, columns = np.cos(rng.uniform(0.5, 5, (2, classes, 3, 1)) * position)
    waves = (rows[..., :, None] + columns[..., None, :]).transpose(0, 2, 3, 1)
    tints = rng.uniform(-12, 12, (classes, 1, 1, 3))
    patterns = (64 + 20 * waves + tints).astype(np.uint8)

    def split(count: int) -> Split:
        labels = rng.permutation(count) % classes
        noise = rng.integers(0, 128, (count, _SIDE, _SIDE, 3), dtype=np.uint8)
        return Split(patterns[labels] + noise, labels)

    name = "generated CIFAR-shaped images"
    return ImageData(
        name, split(_TRAIN), split(_HELD_OUT), [str(n) for n in range(classes)], generated=True
    )
