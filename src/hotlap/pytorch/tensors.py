"""Finding and copying tensors: in a batch or an output, however nested, or in autograd's graph."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for item in tree:
            yield from tensors_in(item)
    elif (fields := named_items(tree)) is not None:
        for item in fields.values():
            yield from tensors_in(item)


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` with each tensor changed, in the order of `tensors_in`."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [map_tensors(change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    fields = named_items(tree)
    if fields is None:
        return tree
    changed = {name: map_tensors(change, item) for name, item in fields.items()}
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return changed
    result = copy.copy(tree)
    for name, item in changed.items():
        if isinstance(result, MutableMapping):
            result[name] = item
        else:
            object.__setattr__(result, name, item)  # also for frozen dataclasses
    return result


def on_copies(call: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a model that may change its inputs in place."""
    args, kwargs = map_tensors(torch.clone, (args, kwargs))
    return call(*args, **kwargs)


def with_tensors(tree: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """A copy of `tree` with these in place of its own, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def named_items(tree: Any) -> Mapping[Any, Any] | None:
    """The entries of a mapping or the fields of a dataclass; None for anything else."""
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def snapshot(tree: Any) -> Any:
    """A copy on the CPU that later steps can't change."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def holds_any(optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> bool:
    return not set(map(id, held_by(optimizer))).isdisjoint(map(id, parameters))


def laid_out_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.shape != parameter.shape or tensor.is_sparse or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)


def leaves_of(outputs: Iterable[object]) -> list[torch.Tensor]:
    """The tensors into whose `grad` a backward pass from these would accumulate."""
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
    nodes = (node for node in nodes_of(tensors) if type(node).__name__ == "AccumulateGrad")
    return leaves + [node.variable for node in nodes]


def nodes_of(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Each node of autograd's graph that a backward pass from these would reach."""
    seen: set[Any] = {tensor.grad_fn for tensor in tensors if tensor.grad_fn}
    waiting = list(seen)
    while waiting:
        yield (node := waiting.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def count_values(value: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(value))
