"""Whether a model gives the same outputs and gradients without its padding."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.deferred.trimming.cuts import Axes, Piece
from hotlap.deferred.trimming.leaves import leaves_in
from hotlap.pytorch.calls import rehearsing
from hotlap.pytorch.closeness import distance, least_exact_bound, size
from hotlap.pytorch.tensors import tensors_in

_GRADIENT_ERROR = 1e-3


def rehearse(model: nn.Module, call: Any) -> Any:
    # A function mode would turn off PyTorch's own ways around padding.
    is_training = any(getattr(part, "training", False) for part in model.modules())
    with (
        rehearsing(model),
        torch.autocast(next(tensors_in(call)).device.type, enabled=False),
        _WithoutDropout() if is_training else nullcontext(),
    ):
        return model._call_impl(*call[0], **call[1])


class _WithoutDropout(TorchFunctionMode):
    """Dropout draws by shape, and would hide whether the padding matters."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in (F.dropout, torch.dropout):
            return args[0]
        attention = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
        if (place := attention.get(func)) and len(args) > place:
            args[place] = 0.0
        elif place:
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)


def axes_of_outputs(
    whole: Any, parts: list[Any], pieces: Sequence[Piece], shape: Sequence[int]
) -> list[Axes]:
    """Raises ValueError if the pieces' outputs aren't parts of the whole's."""
    found = []
    for expected, *ours in zip(*map(leaves_in, [whole, *parts]), strict=True):
        if not isinstance(expected, torch.Tensor):
            if any(each != expected for each in ours):
                raise ValueError
            continue
        samples = [dim for dim, size in enumerate(expected.shape) if size == shape[0]]
        positions = [dim for dim, size in enumerate(expected.shape) if size == shape[1]]
        guesses = [Axes(s, p) for p in (None, *positions) for s in samples if s != p]
        guesses = [Axes()] * (len(pieces) == 1) + guesses
        first, *_ = filter(partial(_fits, expected.shape, ours, pieces), guesses)
        found.append(first)
    return found


def _fits(
    whole: torch.Size, parts: list[torch.Tensor], pieces: Sequence[Piece], axes: Axes
) -> bool:
    for part, piece in zip(parts, pieces, strict=True):
        sizes = {axes.samples: len(piece.samples), axes.positions: piece.end - piece.start}
        if part.shape != tuple(sizes.get(dim, size) for dim, size in enumerate(whole)):
            return False
    return True


def have_same_gradients(
    ours: list[torch.Tensor], expected: list[torch.Tensor], weights: list[nn.Parameter]
) -> bool:
    """Equal outputs would not show it where a layer starts at zero."""
    chosen = [index for index, each in enumerate(expected) if each.requires_grad]
    weights = [each for each in weights if each.requires_grad]
    if not (chosen and weights):
        return True
    draw = torch.Generator().manual_seed(0)
    slopes = [torch.randn(ours[i].shape, generator=draw).to(ours[i]) for i in chosen]
    found, wanted = (
        torch.autograd.grad([each[i] for i in chosen], weights, slopes, materialize_grads=True)
        for each in (ours, expected)
    )
    bound = max(_GRADIENT_ERROR, least_exact_bound(expected))
    gaps = (distance(a.to_dense(), b.to_dense()) for a, b in zip(found, wanted, strict=True))
    return math.hypot(*gaps) <= bound * math.hypot(*(size(each.to_dense()) for each in wanted))
