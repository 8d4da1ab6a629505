"""What is to be done to an image, and doing it to many at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hotlap.data.batched import padded_windows

CPU = torch.device("cpu")
# The name of an in-place method of tensors, and a number or one for each channel.
Arithmetic = tuple[str, float | tuple[float, ...]]


@dataclass
class Plan:
    """What some transforms do to every image of one shape: a window on it, turned into floats."""

    channels: int
    height: int
    width: int
    # Rows on each side, columns on each side, and NumPy's name for the way.
    padding: tuple[int, int, str] = (0, 0, "constant")
    # The height and width before padding, if there is any.
    unpadded: tuple[int, int] | None = None
    is_cropped: bool = False
    is_erased: bool = False
    # The class of tensor that it is by now; None while it is a PIL image.
    kind: type[torch.Tensor] | None = None
    # Empty while it is bytes.
    arithmetic: tuple[Arithmetic, ...] = ()
    # What is decided for each sample, in the order of the random draws.
    moves: list[Callable[["Draft"], None]] = field(default_factory=list)
    # Whether torchvision puts the channels last in memory: in a sample, and in a stack.
    layout: tuple[bool, bool] = (False, False)

    @cached_property
    def group(self) -> tuple[Any, ...]:
        """Equal for plans whose drafts can be finished together."""
        return self.channels, self.height, self.width, self.padding, self.unpadded, self.arithmetic


class Draft:
    """One image, with its own draws."""

    top = left = 0
    is_mirrored = is_upside_down = False
    # Last of all: the rows and columns that are painted over, and with what.
    erased: tuple[slice, slice, torch.Tensor] | None = None

    def __init__(self, plan: Plan, pixels: np.ndarray) -> None:
        self.plan, self._pixels = plan, pixels
        for move in plan.moves:
            move(self)

    def shift(self, top: int, left: int, spare_rows: int, spare_columns: int) -> None:
        self.top += spare_rows - top if self.is_upside_down else top
        self.left += spare_columns - left if self.is_mirrored else left

    def planes(self) -> np.ndarray:
        """Without padding the window is cut out at once, so images may differ in size."""
        pixels, plan = self._pixels, self.plan
        if not plan.unpadded:
            pixels = pixels[self.top : self.top + plan.height, self.left : self.left + plan.width]
        return pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels[None]

    def tensor(self, values: torch.Tensor | None = None) -> torch.Tensor:
        values, kind = finished([self])[0] if values is None else values, self.plan.kind
        if self.plan.layout[0]:
            values = values.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        return values if kind is None or kind is torch.Tensor else values.as_subclass(kind)


def finished(drafts: Sequence[Draft], device: torch.device = CPU) -> torch.Tensor:
    """Drafts of one group as a batch, with torchvision's arithmetic in torchvision's order."""
    plan = drafts[0].plan
    size = (plan.height, plan.width)
    stacked = np.empty((len(drafts), plan.channels, *(plan.unpadded or size)), np.uint8)
    for row, draft in enumerate(drafts):
        stacked[row] = draft.planes()
    images = torch.from_numpy(stacked).to(device)
    if plan.unpadded:
        top, left = torch.from_numpy(np.array([(draft.top, draft.left) for draft in drafts]).T)
        images = padded_windows(images, plan.padding, top, left, size)
    for axis, flags in (
        (-1, [draft.is_mirrored for draft in drafts]),
        (-2, [draft.is_upside_down for draft in drafts]),
    ):
        if any(flags):
            rows = torch.from_numpy(np.flatnonzero(flags)).to(device)
            images.index_copy_(0, rows, images.index_select(0, rows).flip(axis))
    if plan.arithmetic:
        images = images.to(torch.float32, memory_format=torch.contiguous_format)
    for method, operand in plan.arithmetic:
        by_channel = isinstance(operand, tuple)
        getattr(images, method)(
            images.new_tensor(operand).view(-1, 1, 1) if by_channel else operand
        )
    for row, draft in enumerate(drafts):
        if draft.erased:
            images[row, :, draft.erased[0], draft.erased[1]] = draft.erased[2].to(device)
    return images
