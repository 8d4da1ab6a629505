"""The gradient of a deferred tensor, whose readers took rows of its node and not the tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hotlap.deferred.nodes import Given, Ref, spread
from hotlap.deferred.tensor import Deferred, made_real
from hotlap.errors import HotlapError

_UNKNOWN = (
    "the job asks for the gradient of a result that hotlap had computed in another way, so it "
    "can't be given. Take padding=pack, logits and attention out of the recipe"
)


def is_bypassed(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and tensor.requires_grad and tensor.lineage[-1].count > 0


def register_hook(tensor: Deferred, hook: Callable[[torch.Tensor], Any]) -> Any:
    pieces, assemble = _pieces_of(tensor)
    ref = tensor.ref

    def on_gradients(gradients: Sequence[torch.Tensor | None]) -> Any:
        gradient = assemble(gradients)
        if (changed := hook(gradient)) is None or changed is gradient:
            return None
        split = ref.split
        if len(gradients) > 1 or ref.source(split).rows is not None or ref.layout.first_column:
            raise HotlapError(_UNKNOWN)
        rows: torch.Tensor = changed.reshape(split.fine).permute(split.order).reshape(shape)
        return rows

    shape = pieces[0].shape
    if len(pieces) == 1:
        return pieces[0].register_hook(lambda gradient: on_gradients([gradient]))  # type: ignore[no-untyped-call]
    return torch.autograd.graph.register_multi_grad_hook(pieces, on_gradients)


def retain_grad(tensor: Deferred) -> None:
    real = made_real(tensor, in_full=True)
    total: list[torch.Tensor] = []

    def keep(gradient: torch.Tensor) -> None:
        total[:] = [sum(total, gradient.clone())]
        real.grad = total[0]

    register_hook(tensor, keep)


def grad(outputs: Any, inputs: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """As `torch.autograd.grad`."""
    found = [_pieces_of(each) if is_bypassed(each) else None for each in inputs]  # type: ignore[arg-type]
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
    has_other_readers = tensor.lineage[-1].count != tensor.lineage[0].count
    if not tensor.family.ref or has_other_readers or tensor.ref.node.is_skipped:
        raise HotlapError(_UNKNOWN)
    made_real(tensor, in_full=True)
    tape, node = tensor.tape, tensor.ref.node
    count, layout = node.rows, tensor.ref.layout
    ids, pieces = zip(*node.pieces, strict=True)
    nothing = node.data.detach()[:0].clone()

    def assemble(gradients: Sequence[torch.Tensor | None]) -> torch.Tensor:
        found = [(i, g) for i, g in zip(ids, gradients, strict=True) if g is not None]
        rows = np.concatenate([ids[0][:0], *(i for i, _ in found)])
        total = spread(torch.cat([nothing, *(g for _, g in found)]), rows, count)
        return Ref(Given(tape, total), layout).dense()

    return list(pieces), assemble
