"""Tensors that share memory. A job may keep a view of any weight, buffer, gradient or state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer


def viewers(storage: torch.UntypedStorage) -> int:
    """How many tensors use this memory. A NumPy array made from one keeps a tensor of its own."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` itself counts


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Unlike a sparse or lazy tensor, or a subclass that wraps others."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    is_plain = is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return is_plain and tensor.layout == torch.strided


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its strides, but for those of single rows, which mean nothing."""
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


class _Placement(NamedTuple):
    name: str
    tensor: torch.Tensor
    storage: torch.UntypedStorage
    order: list[int]


def link_cut_by(change: Callable[[], None], owner: nn.Module | Optimizer) -> str | None:
    """Run `change`, and describe what it did to the first tensor whose aliases it broke."""
    before = [
        _Placement(name, tensor, tensor.untyped_storage(), memory_order(tensor))
        for name, tensor in _tensors_of(owner)
        if has_plain_memory(tensor)
    ]
    change()
    kept = {id(tensor) for _, tensor in _tensors_of(owner)}
    for name, tensor, storage, order in before:
        if id(tensor) not in kept:
            return f"replaces or drops {name}, which the job may be holding"
        if tensor.untyped_storage() is not storage and viewers(storage):
            return f"moves {name} away from a view of it that the job holds"
        if memory_order(tensor) != order:
            return f"changes the strides of {name}, so that flattening it gives no view"
    return None


def _tensors_of(owner: nn.Module | Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(owner, nn.Module):
        weights = [(f"`{name}`", weight) for name, weight in owner.named_parameters()]
        yield from ((f"`{name}`", buffer) for name, buffer in owner.named_buffers())
    else:
        weights = [("a weight", each) for group in owner.param_groups for each in group["params"]]
        for _, weight in weights:
            for key, value in owner.state.get(weight, {}).items():
                if isinstance(value, torch.Tensor):
                    yield f"the optimizer's `{key}`", value
    for name, weight in weights:
        yield name, weight
        if weight.is_leaf and weight.grad is not None:
            yield f"the gradient of {name}", weight.grad
