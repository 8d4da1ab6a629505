"""The gradient of a deferred tensor, whose readers took rows of its node and not the tensor."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from hotlap.deferred.layout import matrix
from hotlap.deferred.nodes import Given, Ref, spread
from hotlap.deferred.tensor import Deferred, made_real
from hotlap.errors import HotlapError

_UNKNOWN = (
    "the job asks for the gradient of a result that hotlap had computed in another way, so it "
    "can't be given. Take padding=pack, logits and attention out of the recipe"
)


def is_bypassed(tensor: object) -> TypeGuard[Deferred]:
    if not isinstance(tensor, Deferred) or not tensor.requires_grad:
        return False
    return tensor.lineage[-1].bypassing > 0 or tensor.lineage[-1].is_copied


def register_hook(tensor: Deferred, hook: Callable[[torch.Tensor], Any]) -> Any:
    pieces, assemble = _pieces_of(tensor)
    ref = tensor.ref

    def on_gradients(gradients: Sequence[torch.Tensor | None]) -> Any:
        gradient = assemble(gradients)
        if (changed := hook(gradient)) is None or changed is gradient:
            return None
        split = ref.split
        source = ref.source(split)
        is_whole = source.rows is None and source.in_row == matrix((), split.features)
        if len(gradients) > 1 or not is_whole or changed.numel() != math.prod(shape):
            raise HotlapError(_UNKNOWN)
        rows: torch.Tensor = changed.reshape(split.fine).permute(split.order).reshape(shape)
        return rows

    shape = pieces[0].shape
    if len(pieces) == 1:
        return pieces[0].register_hook(lambda gradient: on_gradients([gradient]))  # type: ignore[no-untyped-call]
    return torch.autograd.graph.register_multi_grad_hook(pieces, on_gradients)


def retain_grad(tensor: Deferred) -> None:
    real = made_real(tensor, in_full=True)

    def keep(gradient: torch.Tensor) -> None:
        with warnings.catch_warnings(action="ignore"):  # that it is no leaf
            real.grad = gradient.clone() if real.grad is None else real.grad + gradient

    register_hook(tensor, keep)


def backward(*args: Any, inputs: Sequence[torch.Tensor], **kwargs: Any) -> None:
    """As `torch.autograd.backward`."""
    asked = []
    for each in inputs:
        if is_bypassed(each):
            retain_grad(each)
        asked += _pieces_of(each)[0] if is_bypassed(each) else [each]
    args, kwargs = made_real((args, kwargs | {"inputs": asked}), in_full=True)
    torch.autograd.backward(*args, **kwargs)


def grad(outputs: Any, inputs: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """As `torch.autograd.grad`."""
    found = [_pieces_of(each) if is_bypassed(each) else None for each in inputs]
    asked = [each[0] if each else [tensor] for each, tensor in zip(found, inputs, strict=True)]
    flat = [tensor for some in asked for tensor in some]
    outputs, flat, args, kwargs = made_real((outputs, flat, args, kwargs), in_full=True)
    gradients = iter(torch.autograd.grad(outputs, flat, *args, **kwargs | {"allow_unused": True}))
    taken = [[next(gradients) for _ in some] for some in asked]
    return tuple(
        each[1](some) if each else some[0] for each, some in zip(found, taken, strict=True)
    )


def _pieces_of(tensor: Deferred) -> tuple[list[torch.Tensor], Callable[..., torch.Tensor]]:
    """The tensors that hold its rows, and what makes its gradient from theirs."""
    of_node, own = tensor.lineage[0], tensor.lineage[-1]
    if not tensor.family.ref or own.count != of_node.count or tensor.ref.node.is_skipped:
        raise HotlapError(_UNKNOWN)
    made_real(tensor, in_full=True)
    tape, node = tensor.tape, tensor.ref.node
    count, layout = node.rows, tensor.ref.layout
    ids, pieces = zip(*node.pieces, strict=True)
    nothing = node.data.detach()[:0].clone()

    def assemble(gradients: Sequence[torch.Tensor | None]) -> torch.Tensor:
        if own.count != of_node.count:  # the node has since got other readers
            raise HotlapError(_UNKNOWN)
        found = [(i, g) for i, g in zip(ids, gradients, strict=True) if g is not None]
        rows = np.concatenate([ids[0][:0], *(i for i, _ in found)])
        total = spread(torch.cat([nothing, *(g for _, g in found)]), rows, count)
        return Ref(Given(tape, total), layout).dense()

    return list(pieces), assemble
