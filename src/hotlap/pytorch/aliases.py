"""Tensors that share memory. A job may keep a view of any weight, buffer, gradient or state."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from hotlap.pytorch.tensors import held_by


def viewers(storage: torch.UntypedStorage) -> int:
    """How many tensors use this memory. A NumPy array made from one keeps a tensor of its own."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` itself counts


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Unlike a sparse, lazy or freed tensor, or a subclass that wraps others."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    is_plain = is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    is_plain = is_plain and tensor.layout == torch.strided
    return is_plain and (not tensor.numel() or tensor.untyped_storage().nbytes() > 0)


def make_private(tensor: torch.Tensor) -> bool:
    """See to it that only PyTorch can write the tensor, unless that might cut a link.

    Memory that NumPy has ever seen can't be resized. Nor can a loaded checkpoint's, so that is
    exchanged for a copy, in which a later view of NumPy's shows.
    """
    storage = tensor.untyped_storage()
    if storage.resizable():
        return _is_pytorchs(tensor)
    if viewers(storage) > 1 or not (_is_pytorchs(tensor) or _is_mapped_checkpoint(tensor)):
        return False
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.detach().clone()
    return True


def _is_pytorchs(tensor: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def _is_mapped_checkpoint(tensor: torch.Tensor) -> bool:
    """As safetensors and `torch.load` map them: privately. Only Linux tells."""
    address = tensor.data_ptr()
    with suppress(OSError), Path("/proc/self/maps").open(errors="surrogateescape") as mappings:
        for line in mappings:
            start, end = line.partition(" ")[0].split("-")
            if int(start, 16) <= address < int(end, 16):
                _, access, _, _, _, *path = line.rstrip("\n").split(maxsplit=5)
                if not (access.endswith("p") and path and path[0].startswith("/")):
                    return False
                with Path(path[0]).open("rb") as file:  # NumPy maps files too, but its own kinds
                    header = file.read(10)
                return header.startswith(b"PK") or header.endswith(b'{"')
    return False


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
    weights: list[tuple[str, torch.Tensor]]
    if isinstance(owner, nn.Module):
        weights = [(f"`{name}`", weight) for name, weight in owner.named_parameters()]
        yield from ((f"`{name}`", buffer) for name, buffer in owner.named_buffers())
    else:
        weights = [("a weight", each) for each in held_by(owner)]
        for _, weight in weights:
            for key, value in owner.state.get(weight, {}).items():
                if isinstance(value, torch.Tensor):
                    yield f"the optimizer's `{key}`", value
    for name, weight in weights:
        yield name, weight
        if weight.is_leaf and weight.grad is not None:
            yield f"the gradient of {name}", weight.grad
