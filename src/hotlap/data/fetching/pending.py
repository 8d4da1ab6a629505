"""A sample whose random draws are made, but whose pixels wait for the rest of their batch."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from hotlap.data.batched import padded_windows

_CPU = torch.device("cpu")
# The name of an in-place method of tensors, and a number or one for each channel.
Arithmetic = tuple[str, float | tuple[float, ...]]


class Draft:
    """A window on some bytes, which may be padded, mirrored, and then turned into floats."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels if pixels.ndim == 3 else pixels[..., None]
        self.height, self.width, self.channels = self.pixels.shape
        self.top = self.left = 0
        # Rows on each side, columns on each side, and NumPy's name for the way.
        self.padding = (0, 0, "constant")
        self.is_mirrored = self.is_upside_down = False
        # The class of tensor that it is by now; None while it is a PIL image.
        self.kind: type[torch.Tensor] | None = None
        # Empty while it is bytes.
        self.arithmetic: tuple[Arithmetic, ...] = ()
        # Last of all: the rows and columns that are painted over, and with what.
        self.erased: tuple[slice, slice, torch.Tensor] | None = None
        # Whether torchvision puts the channels last in memory: in a sample, and in a stack.
        self.layout = (False, False)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.top += self.height - height - top if self.is_upside_down else top
        self.left += self.width - width - left if self.is_mirrored else left
        self.height, self.width = height, width

    def pad(self, rows: int, columns: int, way: str) -> None:
        """Only once, and only where nothing is cropped yet."""
        self.padding = (rows, columns, way)
        self.height += 2 * rows
        self.width += 2 * columns

    @property
    def is_padded(self) -> bool:
        return self.padding[:2] != (0, 0)

    def source(self) -> np.ndarray:
        """Without padding the window is cut out at once, so images may differ in size."""
        if self.is_padded:
            return self.pixels
        return self.pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def group(self) -> tuple[Any, ...]:
        """Equal for drafts that can be finished together."""
        shape = self.pixels.shape if self.is_padded else self.channels
        return shape, self.height, self.width, self.padding, self.arithmetic

    def tensor(self, values: torch.Tensor | None = None) -> torch.Tensor:
        values = finished([self])[0] if values is None else values
        if self.layout[0]:
            values = values.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        return values if self.kind in (None, torch.Tensor) else values.as_subclass(self.kind)  # type: ignore[arg-type]


def finished(drafts: Sequence[Draft], device: torch.device = _CPU) -> torch.Tensor:
    """Drafts of one group as a batch, with torchvision's arithmetic in torchvision's order."""
    first = drafts[0]
    stacked = torch.from_numpy(np.stack([draft.source() for draft in drafts]))
    images = stacked.to(device).permute(0, 3, 1, 2).contiguous()
    if first.is_padded:
        top, left = torch.tensor([(draft.top, draft.left) for draft in drafts]).T
        images = padded_windows(images, first.padding, top, left, (first.height, first.width))
    for axis, flags in (
        (-1, [draft.is_mirrored for draft in drafts]),
        (-2, [draft.is_upside_down for draft in drafts]),
    ):
        if any(flags):
            rows = torch.tensor([row for row, flag in enumerate(flags) if flag], device=device)
            images.index_copy_(0, rows, images.index_select(0, rows).flip(axis))
    if first.arithmetic:
        images = images.to(torch.float32, memory_format=torch.contiguous_format)
    for method, operand in first.arithmetic:
        by_channel = isinstance(operand, tuple)
        getattr(images, method)(
            images.new_tensor(operand).view(-1, 1, 1) if by_channel else operand
        )
    for row, draft in enumerate(drafts):
        if draft.erased:
            images[row, :, draft.erased[0], draft.erased[1]] = draft.erased[2].to(device)
    return images


class Pending(torch.Tensor):
    """Code that uses it before it is collated gets it computed on the spot."""

    draft: Draft
    computed: torch.Tensor | None = None

    @staticmethod
    def of(draft: Draft) -> "Pending":
        pending: Pending = torch.Tensor._make_wrapper_subclass(  # type: ignore[assignment]
            _pending_class(draft.kind),
            (draft.channels, draft.height, draft.width),
            dtype=torch.float32 if draft.arithmetic else torch.uint8,
        )
        pending.draft = draft
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_computed(args), **_computed(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what passes the other by, such as `torch.tensor(sample)`."""
        return func(*_computed(args), **_computed(kwargs or {}))


@cache
def _pending_class(kind: Any) -> type:
    return Pending if kind is torch.Tensor else type("Pending", (Pending, kind), {})


def _computed(found: Any) -> Any:
    if isinstance(found, Pending):
        if found.computed is None:
            found.computed = found.draft.tensor()
        return found.computed
    if isinstance(found, dict):
        return {key: _computed(each) for key, each in found.items()}
    if isinstance(found, list | tuple) and not isinstance(found, torch.Size):
        return (list if isinstance(found, list) else tuple)(map(_computed, found))
    return found


def stacked(samples: Sequence[Any], device: torch.device) -> torch.Tensor | None:
    """What the default collate function makes of them; None unless they are of one group."""
    if not all(isinstance(each, Pending) and each.computed is None for each in samples):
        return None
    drafts = [each.draft for each in samples]
    if len({draft.group() for draft in drafts}) > 1:
        return None
    return laid_out(finished(drafts, device), drafts[0].layout[1])


def laid_out(batch: torch.Tensor, stacks_channels_last: bool) -> torch.Tensor:
    """As the default collate function does, which in a worker fills a contiguous tensor."""
    if stacks_channels_last and get_worker_info() is None:
        return batch.contiguous(memory_format=torch.channels_last)
    return batch.contiguous()


def stacks_channels_last(sample: torch.Tensor) -> bool:
    if sample.ndim != 3 or sample.is_contiguous():
        return False
    return not torch.stack([sample, sample]).is_contiguous()


def settle(samples: Sequence[Pending]) -> None:
    """Turn them into ordinary tensors, wherever they are held."""
    groups = defaultdict(list)
    for each in samples:
        if each.computed is None:
            groups[each.draft.group()].append(each)
    for group in groups.values():
        for each, values in zip(group, finished([each.draft for each in group]), strict=True):
            each.computed = each.draft.tensor(values.clone())
    for each in samples:
        with suppress(RuntimeError):  # something else holds it, and it goes on standing in
            real = _computed(each)
            if not real.requires_grad:
                with torch._C.DisableTorchFunctionSubclass():
                    torch.utils.swap_tensors(each, real.as_subclass(type(real)))
