"""The values in a call's arguments or outputs, including those inside any object."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hotlap.pytorch.tensors import named_items


def leaves_in(tree: Any) -> Iterator[Any]:
    """Also those inside any object, such as a cache of keys and values."""
    if isinstance(tree, tuple | list):
        for item in tree:
            yield from leaves_in(item)
    elif (items := named_items(tree) or _attributes(tree)) is not None:
        for item in items.values():
            yield from leaves_in(item)
    else:
        yield tree


def tensor_leaves(output: Any) -> list[torch.Tensor]:
    return [each for each in leaves_in(output) if isinstance(each, torch.Tensor)]


def given_values(call: Any) -> list[Any]:
    """An object, such as a cache, is given as it is: the model may write to it."""
    values = [*call[0], *call[1].values()]
    containers = dict | list | tuple
    return [x for v in values for x in (leaves_in(v) if isinstance(v, containers) else [v])]


def map_leaves(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy with each of those tensors changed."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, tuple | list):
        changed = [map_leaves(change, item) for item in tree]
        return type(tree)(*changed) if hasattr(tree, "_fields") else type(tree)(changed)
    if (items := named_items(tree) or _attributes(tree)) is None:
        return tree
    result = copy.copy(tree)
    for name, item in list(items.items()):
        if items is tree:
            result[name] = map_leaves(change, item)
        else:
            object.__setattr__(result, name, map_leaves(change, item))
    return result


def is_stateless(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor | str | int | float | torch.dtype | torch.device | None)


def _attributes(value: Any) -> dict[str, Any] | None:
    is_opaque = isinstance(value, torch.Tensor | nn.Module) or callable(value)
    return None if is_opaque else getattr(value, "__dict__", None)
