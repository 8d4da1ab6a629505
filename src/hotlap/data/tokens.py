"""Which positions of a batch hold real tokens, told from its values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hotlap.pytorch.tensors import named_items

_ID_TYPES = (torch.int64, torch.int32)
# Narrower rows of integers are pairs or a few features, unless a name says otherwise.
_FEWEST_POSITIONS = 4
# In a mask that is added to attention scores, this much or less hides a position.
_HIDDEN = -1e4
_NO_INPUT = ("label", "token_type", "segment", "special", "position", "loss", "global")
_SECOND_SEQUENCE = ("decoder", "tgt", "trg", "target", "memory")


class _Named(NamedTuple):
    name: str
    tensor: torch.Tensor

    def says(self, *words: str) -> bool:
        return any(word in self.name for word in words)


def real_positions(tree: Any) -> torch.Tensor | None:
    """A bool [batch, positions] that is True at real tokens; None if `tree` is not text.

    `tree` is a batch, or a call's (args, kwargs). Of two sequences, as in translation, the source
    is taken. It reads values, so on a GPU it waits for the device.
    """
    inputs = sorted(_inputs(tree), key=lambda each: each.says(*_SECOND_SEQUENCE))
    masks = [each for each in inputs if _is_mask(each.tensor)]
    others = [each for each in inputs if not any(each is mask for mask in masks)]
    ids = next((each for each in others if _are_ids(each)), None)
    embedded = [each for each in others if each.tensor.ndim == 3 and ids is None]
    for sequence in [ids] if ids else embedded[:1]:
        if (real := _from_masks(masks, sequence.tensor)) is not None:
            return real
    if ids is None:
        return None
    if ids.says("input_ids", "token"):
        return _from_ids(ids.tensor)
    # Beside pixels or measurements, integers are labels or categories.
    if any(each.tensor.is_floating_point() and each.tensor[0].numel() > 1 for each in others):
        return None
    real = _from_ids(ids.tensor)
    return None if real.all() and _are_categories(ids.tensor) else real


def possible_text(tree: Any) -> list[Any]:
    """What `real_positions` needs of `tree`, to be read later. It is empty for most other jobs.

    It only looks at shapes and types, and keeps no large tensor alive.
    """
    inputs = list(_inputs(tree))
    leading = {tuple(sorted(t.shape[:2])) for _, t in inputs if t.ndim == 3}
    if not any(
        t.ndim == 2 and (t.dtype in _ID_TYPES or tuple(sorted(t.shape)) in leading)
        for _, t in inputs
    ):
        return []
    return [{name: t if t.ndim == 2 else _Outline(t.shape, t.dtype)} for name, t in inputs]


class _Outline:
    """In place of a tensor whose values are never read."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype


def _inputs(tree: Any, name: str = "") -> Iterator[_Named]:
    if isinstance(tree, torch.Tensor):
        if tree.ndim > 1 and tree.layout == torch.strided and not tree.is_nested and tree.numel():
            yield _Named(name, tree)
    elif isinstance(tree, _Outline):
        yield _Named(name, torch.empty(tree.shape, dtype=tree.dtype, device="meta"))
    elif isinstance(tree, tuple | list) and not hasattr(tree, "_asdict"):
        for item in tree:
            yield from _inputs(item, name)
    else:
        items = tree._asdict() if isinstance(tree, tuple) else named_items(tree)  # type: ignore[attr-defined]
        for key, item in (items or {}).items():
            lowered = str(key).lower()
            if not any(word in lowered for word in _NO_INPUT):
                yield from _inputs(item, lowered)


def _is_mask(tensor: torch.Tensor) -> bool:
    if tensor.ndim != 2 or tensor.is_complex():
        return False
    marked = tensor[tensor != 0]
    return bool((marked == 1).all() or (tensor.is_floating_point() and (marked <= _HIDDEN).all()))


def _are_ids(each: _Named) -> bool:
    ids = each.tensor
    if ids.ndim != 2 or ids.dtype not in _ID_TYPES:
        return False
    if each.says("input_ids", "token"):
        return True
    # Labels have -100 where they are ignored.
    return ids.shape[1] >= _FEWEST_POSITIONS and bool(ids.min() >= -1)


def _from_masks(masks: list[_Named], sequence: torch.Tensor) -> torch.Tensor | None:
    """The reading of a mask that has most in its favour."""
    readings = []
    for mask in masks:
        # nn.Transformer takes its sequences with time first, and their masks with the batch first.
        layouts = (sequence, sequence.transpose(0, 1))
        fitting = [each for each in layouts if each.shape[:2] == mask.tensor.shape]
        ids = [each.to(mask.tensor.device) for each in fitting if each.ndim == 2]
        marked = mask.tensor != 0
        if not fitting or ((marked[:, 1:] != marked[:, :-1]).sum(1) > 1).any():
            continue
        for real, ones_are_real in ((marked, True), (~marked, False)):
            if evidence := _evidence(mask, real, ones_are_real, ids):
                is_named = mask.says("attention", "pad") and not mask.says(*_SECOND_SEQUENCE)
                readings.append(((is_named, evidence, int(real.sum())), real))
    return max(readings, key=lambda reading: reading[0])[1] if readings else None


def _evidence(mask: _Named, real: torch.Tensor, ones_are_real: bool, ids: list[Any]) -> int:
    """How strongly the values say that `real` is right; 0 if they say that it is wrong."""
    tensor = mask.tensor
    is_additive = tensor.is_floating_point() and bool((tensor < 0).any())
    if not real.any() or (is_additive and ones_are_real):
        return 0
    if real.all():
        # Integer zeros may be token types. They say nothing about padding.
        return 4 * (ones_are_real or tensor.dtype == torch.bool or mask.says("pad"))
    if any(_is_one_id(each[~real]) and not _is_one_id(each[real]) for each in ids):
        return 4 if (~real).sum() > 1 else 3
    if _is_triangle(real) and not mask.says("attention_mask", "pad"):
        return 0
    if is_additive or mask.says("attention_mask", "pad"):
        return 3 * (is_additive or ones_are_real != mask.says("pad"))
    if not real.any(1).all():
        return 0
    if real.all(1).any():
        return 2
    # Only habit is left: padding comes last. Integers that start with 0 are token types.
    return int(bool(real[:, 0].all()) and (ones_are_real or tensor.dtype == torch.bool))


def _is_one_id(ids: torch.Tensor) -> bool:
    return bool((ids == ids[0]).all())


def _is_triangle(real: torch.Tensor) -> bool:
    """A causal mask, which has the batch's shape when there are as many samples as positions."""
    return real.shape[0] == real.shape[1] and bool((real.sum(1).diff().abs() == 1).all())


def _from_ids(ids: torch.Tensor) -> torch.Tensor:
    if (real := _before_padding(ids)) is not None:
        return real
    if (real := _before_padding(ids.flip(1))) is not None:
        return real.flip(1)
    if (real := _before_padding(ids.T)) is not None:  # time comes first
        return real
    return torch.ones_like(ids, dtype=torch.bool)


def _before_padding(ids: torch.Tensor) -> torch.Tensor | None:
    """None unless rows end in runs of an id that is rare elsewhere, as a space would not be."""
    if ids.shape[1] < 2:
        return None
    repeated = ids[ids[:, -1] == ids[:, -2], -1]
    is_pad = ids == (repeated.mode().values if len(repeated) else 0)
    padding = is_pad.flip(1).cumprod(1).flip(1).bool()
    padded, elsewhere = int(padding.sum()), int((is_pad & ~padding).sum())
    # A whole row of it is the [CLS] column of a batch that was read the wrong way round.
    if not padded or padding[:, 0].any():
        return None
    # The end-of-text id often serves as padding, and may also begin each row.
    is_rare = elsewhere <= min(len(ids), padded // 2) and (len(repeated) or not elsewhere)
    return ~padding if is_rare else None


def _are_categories(ids: torch.Tensor) -> bool:
    """In a table some columns have only a few values. In text all draw on one vocabulary."""
    highest, lowest = ids.amax(0), ids.amin(0)
    is_narrow = (highest > lowest) & (highest < 8) & (highest * 4 < highest.max())
    return len(ids) >= 16 and bool(is_narrow.any())
