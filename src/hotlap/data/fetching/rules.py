"""What torchvision's common transforms add to a plan, with the very draws that they make.

A rule returns False for settings that it doesn't cover.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from hotlap.data.fetching.drafts import Draft, Plan

Rule = Callable[[Plan, Any], bool]

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
_PADDINGS = ("constant", "edge", "reflect", "symmetric")


def plan_of(stages: Sequence[Any], plan: Plan, rules: Mapping[type, Rule]) -> Plan | None:
    """An empty `plan` filled in, if the rules cover all stages and these leave a tensor."""
    is_empty = not (stages and plan.height and plan.width)
    is_covered = all(not plan.is_erased and rules[type(stage)](plan, stage) for stage in stages)
    return plan if is_covered and plan.kind and not is_empty else None


def _die(sides: int) -> Callable[[], Any]:
    """It draws what `torch.randint(sides, ())` does, without making a tensor each time."""
    value = torch.empty((), dtype=torch.int64)
    return lambda: value.random_(sides).item()


def _coin(chance: float) -> Callable[[], bool]:
    """Likewise for `torch.rand(1) < chance`."""
    value, bound = torch.empty(1), float(np.float32(chance))
    return lambda: value.uniform_().item() < bound


def _flip(plan: Plan, stage: Any, is_sideways: bool) -> bool:
    def mirror(draft: Draft) -> None:
        draft.is_mirrored ^= happens()

    def turn_over(draft: Draft) -> None:
        draft.is_upside_down ^= happens()

    happens = _coin(stage.p)
    plan.moves.append(mirror if is_sideways else turn_over)
    return True


def _pad(plan: Plan, stage: Any, padding: Any = None) -> bool:
    """Only once, before any crop, and alike on opposite sides, so that a flip may come first."""
    padding = stage.padding if padding is None else padding
    sides = list(padding) if isinstance(padding, list | tuple) else [padding]
    if len(sides) not in (1, 2, 4) or any(type(side) is not int or side < 0 for side in sides):
        return False
    left, top, right, bottom = sides * (4 // len(sides))
    fills = getattr(stage, "_fill", None) or {"others": stage.fill}
    is_black = fills == {"others": 0} and len(plan.arithmetic) < 2
    fits = top < plan.height and left < plan.width and stage.padding_mode in _PADDINGS
    if (
        plan.unpadded
        or plan.is_cropped
        or (left, top) != (right, bottom)
        or not (is_black and fits)
    ):
        return False
    plan.padding, plan.unpadded = (top, left, stage.padding_mode), (plan.height, plan.width)
    plan.height += 2 * top
    plan.width += 2 * left
    return True


def _crop(plan: Plan, size: Sequence[int]) -> tuple[int, int] | None:
    """The rows and columns to spare, unless the image is too small."""
    rows, columns = plan.height - size[0], plan.width - size[1]
    plan.height, plan.width, plan.is_cropped = size[0], size[1], True
    return (rows, columns) if rows >= 0 and columns >= 0 else None


def _random_crop(plan: Plan, stage: Any, is_v2: bool) -> bool:
    if (padding := stage.padding) is not None:
        # The second version keeps left, right, top and bottom.
        sides = [padding[side] for side in (0, 2, 1, 3)] if is_v2 else padding
        if not _pad(plan, stage, sides):
            return False
    if (spare := _crop(plan, stage.size)) is None:
        return False
    # Where only one side has room, the first version still draws for both.
    top, left = (_die(n + 1) if n or (any(spare) and not is_v2) else int for n in spare)
    plan.moves.append(lambda draft: draft.shift(top(), left(), *spare))
    return True


def _center_crop(plan: Plan, stage: Any) -> bool:
    if (spare := _crop(plan, stage.size)) is None:
        return False
    plan.moves.append(lambda draft: draft.shift(round(spare[0] / 2), round(spare[1] / 2), *spare))
    return True


def _to_bytes(plan: Plan, stage: Any) -> bool:
    was_image, plan.kind = plan.kind is None, torch.Tensor
    return was_image


def _to_floats(plan: Plan, stage: Any) -> bool:
    plan.arithmetic = (("div_", 255),)
    return _to_bytes(plan, stage)


def _to_image(plan: Plan, stage: Any) -> bool:
    plan.kind = sys.modules["torchvision.tv_tensors"].Image
    return True


def _to_pure_tensor(plan: Plan, stage: Any) -> bool:
    plan.kind = plan.kind and torch.Tensor
    return True


def _scale(plan: Plan, stage: Any, is_v2: bool) -> bool:
    is_scaled = stage.dtype is torch.float32 and getattr(stage, "scale", True)
    if not (plan.kind and is_scaled) or plan.arithmetic:
        return False
    plan.arithmetic = (("mul_", 1.0 / 255) if is_v2 else ("div_", 255),)
    return True


def _normalize(plan: Plan, stage: Any) -> bool:
    mean, std = stage.mean, stage.std
    if not (plan.arithmetic and type(mean) in (tuple, list) and type(std) in (tuple, list)):
        return False
    if not ({len(mean), len(std)} <= {1, plan.channels} and all(std)):
        return False
    plan.arithmetic += (("sub_", tuple(map(float, mean))), ("div_", tuple(map(float, std))))
    return True


def _erase(plan: Plan, stage: Any, is_v2: bool) -> bool:
    def erase(draft: Draft) -> None:
        if not happens():
            return
        # torchvision's own code draws the box, and needs only a shape for that.
        if is_v2:
            box = tuple(map(stage.make_params([shaped]).get, "ijhwv"))
        else:
            box = stage.get_params(shaped, stage.scale, stage.ratio, value)
        top, left, height, width, paint = box
        if paint is not None and paint is not shaped:  # or no box fitted
            draft.erased = slice(top, top + height), slice(left, left + width), paint

    value = stage.value
    if not is_v2:
        is_number = isinstance(value, int | float)
        value = [float(value)] if is_number else None if isinstance(value, str) else value
    happens = _coin(stage.p)
    shaped = torch.empty(()).expand(plan.channels, plan.height, plan.width)
    plan.moves.append(erase)
    plan.is_erased = True
    return bool(plan.arithmetic) and (value is None or len(value) in (1, plan.channels))


@cache
def rules_of(modules: tuple[str, ...]) -> dict[type, Rule]:
    """By exact class, since a subclass may do anything."""
    found: dict[type, Rule] = {}
    for module in modules:
        is_v2 = module == V2
        named: dict[str, Rule] = {
            "RandomHorizontalFlip": partial(_flip, is_sideways=True),
            "RandomVerticalFlip": partial(_flip, is_sideways=False),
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
