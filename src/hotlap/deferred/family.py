"""Deferred tensors that would share memory in PyTorch, and that memory once one of them is read."""

import math
import weakref
from typing import Any

import numpy as np
import torch

from hotlap.deferred.layout import RowIds, Split
from hotlap.deferred.nodes import Ref, RowMask, index_on


class Family:
    """Only the tokens that have been read are filled in. Each view is then an ordinary one."""

    def __init__(self, ref: Ref, meta: torch.Tensor) -> None:
        self.ref: Ref | None = ref
        self.members: list[weakref.ref[Any]] = []
        self.tensor: torch.Tensor | None = None
        self.is_complete = False
        self._meta, self._claim = meta, ref.node.claim()
        self._filled: Any = False
        self._has_grad = torch.is_grad_enabled()
        ref.node.tape.families.add(self)

    def living(self) -> list[Any]:
        return [member for each in self.members if (member := each()) is not None]

    def fill(self, covered: RowMask) -> None:
        """With these rows of the node, which it must hold."""
        assert self.ref
        node, split = self.ref.node, self.ref.split
        source = self.ref.source(split)
        wanted = covered if source.rows is None else covered[source.rows]
        new = wanted & ~np.asarray(self._filled)
        if not new.any():
            return
        self._filled = wanted | self._filled
        ids = np.flatnonzero(self._filled)
        with node.tape.own_modes(), node.ambient._replace(has_grad=self._has_grad).restored():
            rows, memory = source.take(ids), self.tensor
            if memory is None:
                memory = torch.empty_like(self._meta, dtype=rows.dtype, device=node.device)
            self.tensor = _Fill.apply(rows, memory.data, split, ids, new[ids])  # type: ignore[no-untyped-call]
        self.is_complete = bool(self._filled.all())

    def close(self) -> None:
        """No member can reach a row that isn't filled."""
        self.ref, self.is_complete = None, True
        del self._claim
        needs_graph = any(each.requires_grad for each in self.living())
        if self.tensor is not None and self.tensor.requires_grad and not needs_graph:
            self.tensor = self.tensor.detach()
        for each in self.living():
            each.settle(needs_graph)


class _Fill(torch.autograd.Function):
    """Writes only the new rows, since the user may have changed the others."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, memory: torch.Tensor, split: Split, ids: RowIds, new: RowMask
    ) -> torch.Tensor:
        ctx.split, ctx.ids = split, ids
        target = _tokens_first(memory, split)
        if not new.all():
            rows, ids = rows[index_on(rows.device, new)], ids[new]
        if len(ids) == math.prod(split.tokens):
            target.copy_(rows.reshape(target.shape))
        else:
            target[_places(ids, split, rows.device)] = rows
        return memory.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        split, ids = ctx.split, ctx.ids
        gradient = _tokens_first(gradient, split)
        if len(ids) == math.prod(split.tokens):
            return gradient.reshape(len(ids), *split.features), None, None, None, None
        return gradient[_places(ids, split, gradient.device)], None, None, None, None


def _tokens_first(tensor: torch.Tensor, split: Split) -> torch.Tensor:
    return tensor.view(split.fine).permute(split.order)


def _places(ids: RowIds, split: Split, device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(index_on(device, each.copy()) for each in np.unravel_index(ids, split.tokens))
