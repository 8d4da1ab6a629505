"""What torchvision's common transforms do to a draft, with the very draws that they make.

A rule reads its transform's settings anew for each sample. It returns False, before it has drawn
or changed anything, for a case that it doesn't cover.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from hotlap.data.fetching.pending import Draft

Rule = Callable[[Draft, Any], bool]

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
_PADDINGS = ("constant", "edge", "reflect", "symmetric")


def _below(count: int) -> int:
    return int(torch.randint(count, ()))


def _happens(chance: float) -> bool:
    return torch.rand(1).item() < float(np.float32(chance))


def _mirror(draft: Draft, stage: Any) -> bool:
    draft.is_mirrored ^= _happens(stage.p)
    return True


def _turn_over(draft: Draft, stage: Any) -> bool:
    draft.is_upside_down ^= _happens(stage.p)
    return True


def _margins(draft: Draft, padding: Any, stage: Any) -> tuple[int, int] | None:
    """Rows and columns. Only the same on opposite sides, which a flip leaves as it is."""
    if padding is None:
        return 0, 0
    sides = [padding] if type(padding) is int else list(padding)
    if len(sides) not in (1, 2, 4) or any(type(side) is not int or side < 0 for side in sides):
        return None
    left, top, right, bottom = sides * (4 // len(sides))
    is_whole = not draft.is_padded and (draft.height, draft.width) == draft.pixels.shape[:2]
    fills = getattr(stage, "_fill", None) or {"others": stage.fill}
    is_black = fills == {"others": 0} and len(draft.arithmetic) < 2
    fits = top < draft.height and left < draft.width and stage.padding_mode in _PADDINGS
    return (
        (top, left) if (left, top) == (right, bottom) and is_whole and is_black and fits else None
    )


def _pad(draft: Draft, stage: Any) -> bool:
    if (margins := _margins(draft, stage.padding, stage)) is None:
        return False
    if any(margins):
        draft.pad(*margins, stage.padding_mode)
    return True


def _random_crop(draft: Draft, stage: Any, is_v2: bool) -> bool:
    padding = stage.padding
    if is_v2 and padding is not None:  # which keeps left, right, top and bottom
        padding = [padding[side] for side in (0, 2, 1, 3)]
    if (margins := _margins(draft, padding, stage)) is None:
        return False
    height, width = stage.size
    rows, columns = draft.height + 2 * margins[0] - height, draft.width + 2 * margins[1] - width
    if rows < 0 or columns < 0:
        return False
    if any(margins):
        draft.pad(*margins, stage.padding_mode)
    # Where only one side has room, the first version still draws for both.
    top = _below(rows + 1) if rows or (columns and not is_v2) else 0
    left = _below(columns + 1) if columns or (rows and not is_v2) else 0
    draft.crop(top, left, height, width)
    return True


def _center_crop(draft: Draft, stage: Any) -> bool:
    height, width = stage.size
    rows, columns = draft.height - height, draft.width - width
    if rows < 0 or columns < 0:
        return False
    draft.crop(round(rows / 2), round(columns / 2), height, width)
    return True


def _to_bytes(draft: Draft, stage: Any) -> bool:
    if draft.kind:
        return False
    draft.kind = torch.Tensor
    return True


def _to_floats(draft: Draft, stage: Any) -> bool:
    if not _to_bytes(draft, stage):
        return False
    draft.arithmetic = (("div_", 255),)
    return True


def _to_image(draft: Draft, stage: Any) -> bool:
    draft.kind = sys.modules["torchvision.tv_tensors"].Image
    return True


def _to_pure_tensor(draft: Draft, stage: Any) -> bool:
    draft.kind = draft.kind and torch.Tensor
    return True


def _scale(draft: Draft, stage: Any, is_v2: bool) -> bool:
    is_scaled = stage.dtype is torch.float32 and getattr(stage, "scale", True)
    if not (draft.kind and is_scaled) or draft.arithmetic:
        return False
    draft.arithmetic = (("mul_", 1.0 / 255) if is_v2 else ("div_", 255),)
    return True


def _normalize(draft: Draft, stage: Any) -> bool:
    mean, std = stage.mean, stage.std
    if not (draft.arithmetic and type(mean) in (tuple, list) and type(std) in (tuple, list)):
        return False
    if not ({len(mean), len(std)} <= {1, draft.channels} and all(std)):
        return False
    draft.arithmetic += (("sub_", tuple(map(float, mean))), ("div_", tuple(map(float, std))))
    return True


def _erase(draft: Draft, stage: Any, is_v2: bool) -> bool:
    value = stage.value
    if not is_v2:
        is_number = isinstance(value, int | float)
        value = [float(value)] if is_number else None if isinstance(value, str) else value
    if not draft.arithmetic or (value is not None and len(value) not in (1, draft.channels)):
        return False
    if not _happens(stage.p):
        return True
    # torchvision's own code draws the box, and needs only a shape for that.
    shaped = torch.empty(()).expand(draft.channels, draft.height, draft.width)
    if is_v2:
        top, left, height, width, paint = map(stage.make_params([shaped]).get, "ijhwv")
    else:
        top, left, height, width, paint = stage.get_params(shaped, stage.scale, stage.ratio, value)
    if paint is not None and paint is not shaped:  # or no box fitted
        draft.erased = slice(top, top + height), slice(left, left + width), paint
    return True


# After one of these, a PIL image is a tensor.
CONVERSIONS = (_to_bytes, _to_floats, _to_image)


@cache
def rules_of(modules: tuple[str, ...]) -> dict[type, Rule]:
    """By exact class, since a subclass may do anything."""
    found = {}
    for module in modules:
        is_v2 = module == V2
        named: dict[str, Rule] = {
            "RandomHorizontalFlip": _mirror,
            "RandomVerticalFlip": _turn_over,
            "Pad": _pad,
            "RandomCrop": partial(_random_crop, is_v2=is_v2),
            "CenterCrop": _center_crop,
            "PILToTensor": _to_bytes,
            "ToTensor": _to_floats,
            "ConvertImageDtype": partial(_scale, is_v2=is_v2),
            "Normalize": _normalize,
            "RandomErasing": partial(_erase, is_v2=is_v2),
        }
        if is_v2:
            named["ToDtype"] = partial(_scale, is_v2=True)
            named |= {"ToImage": _to_image, "ToPureTensor": _to_pure_tensor}
        found |= {getattr(sys.modules[module], name): rule for name, rule in named.items()}
    return found
