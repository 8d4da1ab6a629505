"""Views, copies and casts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from hotlap.deferred.layout import Layout, NoRule, reshaped, split_into, telling_strides, viewed
from hotlap.deferred.nodes import RowWise
from hotlap.deferred.operands import is_pending, result_of, row_wise, rule, source_of
from hotlap.deferred.rules import written_out
from hotlap.deferred.tape import Tape
from hotlap.deferred.tensor import Deferred, View, made_real


@rule("view reshape flatten unflatten view_as reshape_as contiguous clone")
def reshape(tape: Tape, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Deferred:
    if func in (torch.Tensor.view_as, torch.Tensor.reshape_as):
        func, args = torch.Tensor.reshape, (args[0].shape,)
    if not isinstance(tensor, Deferred) or any(isinstance(each, torch.dtype) for each in args):
        raise NoRule
    # A deferred result may have other strides than the kernel's, on which `view` would work.
    func = torch.Tensor.reshape if func is torch.Tensor.view else func
    view = _bound(func, args, kwargs)
    if (meta := view(tensor.meta)) is tensor.meta:
        return tensor
    is_copy = meta.untyped_storage() is not tensor.meta.untyped_storage()
    if is_copy and not tensor.is_pending:
        raise NoRule
    layout = reshaped(tensor.ref.layout, tuple(meta.shape))
    return _derived(tensor, layout, meta, None if is_copy else view)


@rule(
    "transpose permute t T mT swapaxes swapdims movedim squeeze unsqueeze expand broadcast_to "
    "expand_as narrow select split chunk unbind split_with_sizes detach"
)
def rearrange(tape: Tape, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if func is torch.Tensor.expand_as:
        func, args = torch.Tensor.expand, (args[0].shape,)
    if not isinstance(tensor, Deferred):
        raise NoRule
    view, shape = _bound(func, args, kwargs), tuple(tensor.shape)
    metas = view(tensor.meta)
    telling = view(torch.empty_strided(shape, telling_strides(shape), device="meta"))
    detaches = func in (torch.detach, torch.Tensor.detach)

    def derived(meta: torch.Tensor, seen: torch.Tensor, view: View) -> Deferred:
        layout = viewed(tensor.ref.layout, tuple(seen.shape), seen.stride(), seen.storage_offset())
        return _derived(tensor, layout, meta, view, detaches)

    if isinstance(metas, torch.Tensor):
        return derived(metas, telling, view)
    return tuple(
        derived(metas[index], seen, partial(_nth, view, index))
        for index, seen in enumerate(telling)
    )


@rule("__getitem__")
def index(tape: Tape, func: Any, tensor: Any, key: Any) -> Any:
    parts = list(key) if isinstance(key, tuple) else [key]
    if all(type(each) in (int, slice) or each is None or each is ... for each in parts):
        ends = [end for each in parts if type(each) is slice for end in (each.start, each.stop)]
        if any(isinstance(end, torch.Tensor) for end in ends):
            key = tuple(map(_with_plain_ends, parts))
        return rearrange(tape, func, tensor, key)
    if not is_pending(tensor) or any(isinstance(each, Deferred) for each in parts):
        raise NoRule
    if any(getattr(each, "ndim", 1) == 0 for each in parts):
        if not all(getattr(each, "dtype", torch.int64) == torch.int64 for each in parts):
            raise NoRule
        return index(tape, func, tensor, tuple(map(_as_number, parts)))
    while type(parts[-1]) is slice and parts[-1] == slice(None) and len(parts) > 1:
        parts.pop()
    split = tensor.ref.split
    if any(each is ... for each in parts) or split.shape != split.tokens + split.features:
        raise NoRule
    if split.order != tuple(range(len(split.order))):
        raise NoRule
    tokens = torch.arange(math.prod(split.tokens), device=tensor.device).view(split.tokens)
    picked = tokens[tuple(parts)].cpu()  # which raises if the key reaches the features
    if not picked.numel():
        raise NoRule
    source, ids = source_of(tape, tensor, split), np.array(picked.flatten().tolist())
    source = source._replace(rows=ids if source.rows is None else source.rows[ids])
    kinds = [(size, True) for size in picked.shape] + [(size, False) for size in split.features]
    node = RowWise(tape, len(ids), lambda rows: rows, [source])
    result = result_of(node, split_into(tuple((each,) for each in kinds)), tensor.dtype, [tensor])
    return result if tape.is_open else made_real(result)


@rule("to type type_as float double half bfloat16 cpu cuda")
def cast(tape: Tape, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Deferred) or "memory_format" in kwargs:
        raise NoRule
    given, *args = (_empty_like(each) for each in (tensor, *args))  # type: ignore[assignment]
    if (tried := func(given, *args, **kwargs)) is given or isinstance(tried, str):
        return tensor if tried is given else tried
    if tried.device != tensor.device or not tensor.is_pending:
        raise NoRule
    convert = partial(torch.Tensor.to, dtype=tried.dtype)
    if scores := written_out.converted(tape, tensor, convert, tried.dtype):
        return scores[0]
    result = row_wise(tape, convert, [tensor])
    assert isinstance(result.ref.node, RowWise)
    result.ref.node.is_cast = True
    return result


def _derived(
    parent: Deferred, layout: Layout, meta: torch.Tensor, view: View | None, detaches: bool = False
) -> Deferred:
    """A view of the parent, or without `view` a copy."""
    detaches |= parent.requires_grad and not torch.is_grad_enabled()
    ref = parent.ref._replace(layout=layout, is_detached=parent.ref.is_detached or detaches)
    has_grad = parent.requires_grad and not detaches
    child = Deferred.of(ref, meta, has_grad, parent.family if view else None)
    if view:
        child.views = (*parent.views, view, *[torch.Tensor.detach] * detaches)
    if not detaches:
        child.lineage = parent.lineage + child.lineage
    return child


def _bound(func: Any, args: Any, kwargs: Any) -> Callable[[torch.Tensor], Any]:
    """It runs again later, when a tensor or a list among the arguments might have changed."""
    if any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())):
        raise NoRule
    args = [tuple(each) if type(each) is list else each for each in args]
    return lambda tensor: func(tensor, *args, **kwargs)


def _nth(views: Callable[[torch.Tensor], Any], index: int, tensor: torch.Tensor) -> Any:
    return views(tensor)[index]


def _as_number(value: Any) -> Any:
    return int(value) if getattr(value, "ndim", 1) == 0 else value


def _with_plain_ends(part: Any) -> Any:
    if type(part) is not slice:
        return part
    return slice(*map(_as_number, (part.start, part.stop, part.step)))


def _empty_like(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device)
