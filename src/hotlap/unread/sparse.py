"""Sparse gradients for embeddings, which turn dense for anyone but plain SGD."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hotlap.unread import watching
from hotlap.unread.watching import GRADIENT, Access


def is_plain_sgd(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Only then is a row without a gradient left exactly as it is."""
    extras = ("momentum", "weight_decay", "fused", "differentiable")
    return type(optimizer) is SGD and not any(group.get(name) for name in extras)


def tables_of(model: nn.Module) -> list[nn.Embedding]:
    """In half precision, adding a row's repeats one by one would round differently."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Embedding)
        and type(module).forward is nn.Embedding.forward
        and not (module.sparse or module.scale_grad_by_freq)
        and type(weight := module._parameters.get("weight")) is nn.Parameter
        and weight.dtype in (torch.float32, torch.float64)
    ]


class SparseGradients(watching.Listener):
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._made_sparse: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.sparse_updates = 0
        self.obstacle = ""

    @contextmanager
    def during_call(self, tables: list[nn.Embedding]) -> Iterator[None]:
        """Outside the call each module is as the job made it, and is saved that way."""
        is_on = torch.is_grad_enabled() and not (self.obstacle or watching.is_distributed())
        is_on = is_on and not torch._C._are_functorch_transforms_active()
        chosen = [each for each in tables if is_on and not each.sparse and self._suits(each.weight)]
        for table in chosen:
            watching.listen(self)
            table.sparse = self._made_sparse[table.weight] = True
        try:
            yield
        finally:
            for table in chosen:
                table.sparse = False

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def on_weights_held(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def on_access(self, weight: torch.Tensor, access: Access) -> None:
        if access is Access.CLEARING or weight not in self._made_sparse:
            return
        if (gradient := GRADIENT.__get__(weight)) is None or not gradient.is_sparse:
            return
        if access is Access.BY_SGD and self._suits(weight):
            self.sparse_updates += 1
            return
        GRADIENT.__set__(weight, gradient.to_dense())
        if not self.obstacle:
            self.obstacle = "something other than plain SGD uses an embedding's gradient"
            self._say(f"goes back to dense gradients: {self.obstacle}")

    def after_backward(self, keeps_graph: bool) -> None:
        """A sparse gradient shares its indices with the batch, which the job may fill again."""
        for weight in self._made_sparse:
            if (gradient := GRADIENT.__get__(weight)) is not None and gradient.is_sparse:
                GRADIENT.__set__(weight, gradient.clone())

    def returned(self, leaf: object, gradient: Any) -> Any:
        leaf = getattr(getattr(leaf, "node", None), "variable", leaf)  # from a GradientEdge
        is_ours = isinstance(leaf, nn.Parameter) and leaf in self._made_sparse
        return gradient.to_dense() if is_ours and gradient is not None else gradient

    def _suits(self, weight: torch.Tensor) -> bool:
        holders = [
            is_plain_sgd(optimizer, group)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if any(each is weight for each in group["params"])
        ]
        return bool(holders) and all(holders) and not watching.has_own_hooks(weight)
