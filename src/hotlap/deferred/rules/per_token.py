"""Operators that treat each token alone: elementwise ones, norms and linear layers."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from hotlap.deferred.layout import NoRule
from hotlap.deferred.nodes import RowMask, RowWise, Source
from hotlap.deferred.operands import functions_named, is_pending, kept, row_wise, rule
from hotlap.deferred.rules import tied, views, written_out
from hotlap.deferred.tape import WIDE, Ambient, Tape
from hotlap.deferred.tensor import Deferred

_ELEMENTWISE = (
    "add sub subtract mul multiply div divide true_divide pow neg __neg__ __rsub__ __rdiv__ "
    "__rtruediv__ __pow__ __rpow__ square sqrt rsqrt reciprocal exp log log1p abs erf sin cos tanh "
    "sigmoid relu relu6 gelu silu elu selu mish softplus leaky_relu hardswish hardtanh clamp clip "
    "clamp_min clamp_max maximum minimum masked_fill where addcmul lerp nan_to_num"
)
_MULTIPLYING, _FILLING = functions_named("mul multiply"), functions_named("masked_fill")


@rule(_ELEMENTWISE)
def elementwise(tape: Tape, func: Any, *args: Any, **kwargs: Any) -> Deferred:
    if "out" in kwargs or (len(args) == 1 and func is torch.where):
        raise NoRule
    if scores := written_out.adjusted(tape, func, args, kwargs):
        return scores[0]
    arguments = dict[Any, Any](enumerate(args)) | kwargs
    keys = [key for key, each in arguments.items() if isinstance(each, torch.Tensor) and each.ndim]
    like = [] if func in _FILLING else [arguments[key] for key in keys]
    keys.sort(key=lambda key: not is_pending(arguments[key]))
    operands = [arguments.pop(key) for key in keys]
    constants, count = {key: kept(value) for key, value in arguments.items()}, len(args)

    def function(*rows: torch.Tensor) -> Any:
        given = constants | dict(zip(keys, rows, strict=True))
        return func(*[given.pop(index) for index in range(count)], **given)

    result = row_wise(tape, function, operands, weights=list(arguments.values()), like=like)
    node = result.ref.node
    is_masking = func in _MULTIPLYING or (func in _FILLING and keys[0] == 0)
    if (
        is_masking
        and len(keys) == 2
        and not (is_pending(mask := operands[1]) or mask.requires_grad)
    ):
        assert isinstance(node, RowWise)
        node.unmasked = cache(partial(_unmasked, node.sources[1], func in _FILLING))
    return result


def _unmasked(mask: Source, is_filling: bool) -> RowMask:
    values = mask.node.data.reshape(mask.node.rows, -1)
    found = np.array((~values.all(1) if is_filling else values.any(1)).tolist())
    return found if mask.rows is None else found[mask.rows]


@rule("dropout")
def dropout(
    tape: Tape, func: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not is_pending(input):
        raise NoRule
    if not (training and p):
        return input
    function = partial(F.dropout, p=p)
    found = written_out.dropped(tape, input, p)
    result = found[0] if found else row_wise(tape, function, [input], like=[input])
    result.ref.node.is_random = True
    tape.draws()
    return result


@rule("linear", starts=True)
def linear(tape: Tape, func: Any, input: Any, weight: Any, bias: Any = None) -> Deferred:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise NoRule
    is_wanted = tape.savings.logits and len(weight) >= WIDE * weight.shape[1] and input.ndim > 1
    if not (is_wanted or _may_start(tape, input)):
        raise NoRule
    weight, bias = kept(tied.table_for(tape, weight)), kept(bias)
    return _linear(tape, lambda rows: F.linear(rows, weight, bias), input, weight, bias)


@rule("addmm")
def addmm(tape: Tape, func: Any, bias: Any, input: Any, weight: Any) -> Deferred:
    if not is_pending(input) or (input.ndim, weight.ndim) != (2, 2):
        raise NoRule
    if bias.shape != weight.shape[1:]:
        raise NoRule
    weight, bias = kept(weight), kept(bias)
    return _linear(tape, lambda rows: torch.addmm(bias, rows, weight), input, weight.t(), bias)


@rule("matmul __matmul__ bmm mm", starts=True)
def matmul(tape: Tape, func: Any, left: Any, right: Any) -> Any:
    if right.ndim == 2 and not is_pending(right):
        return linear(tape, func, left, right.t())
    return written_out.product(tape, left, right)


@rule("einsum", starts=True)
def einsum(tape: Tape, func: Any, equation: str, *operands: Any) -> Any:
    """Where it is a batch of matrix products."""
    left, right = operands[0] if len(operands) == 1 else operands
    inputs, result = equation.replace(" ", "").split("->")
    first, second = inputs.split(",")
    batch = [name for name in result if name in first and name in second]
    (inner,) = set(first) & set(second) - set(result)
    (row,), (column,) = set(first) - set(second), set(second) - set(first)
    if "." in equation or len({len(first), len(second), len(result), len(batch) + 2}) > 1:
        raise NoRule

    def arranged(tensor: torch.Tensor, names: Sequence[str], wanted: Sequence[str]) -> Any:
        if (order := list(map(names.index, wanted))) == sorted(order):
            return tensor
        if isinstance(tensor, Deferred):
            return views.rearrange(tape, torch.permute, tensor, order)
        return tensor.permute(order)

    left = arranged(left, first, [*batch, row, inner])
    product = written_out.product(tape, left, arranged(right, second, [*batch, inner, column]))
    return arranged(product, [*batch, row, column], result)


def _linear(
    tape: Tape, function: Callable[..., Any], input: Any, weight: torch.Tensor, bias: Any
) -> Deferred:
    ambient = Ambient.now(input.device.type)
    parts = [t for t in (input, weight, bias) if t is not None]
    dtypes = {ambient.product_dtype(each.dtype) for each in parts}
    if len(dtypes) > 1 or not input.is_floating_point() or input.shape[-1] != weight.shape[1]:
        raise NoRule
    result = row_wise(tape, function, [input], True, (len(weight), dtypes.pop()), parts)
    node = result.ref.node
    assert isinstance(node, RowWise)
    node.linear, node.work = (weight, bias), weight.numel()
    node.is_output_layer = len(weight) >= WIDE * weight.shape[1]
    tape.written_work += node.work * node.rows
    tape.written_logits += node.is_output_layer * node.rows
    return result


@rule("layer_norm rms_norm", starts=True)
def norm(tape: Tape, func: Any, input: Any, shape: Any, *args: Any, **kwargs: Any) -> Deferred:
    if len(shape) != 1 or not _may_start(tape, input):
        raise NoRule
    args, kwargs = tuple(map(kept, args)), {name: kept(value) for name, value in kwargs.items()}

    def function(rows: torch.Tensor) -> Any:
        return func(rows, shape, *args, **kwargs)

    return row_wise(tape, function, [input], True, weights=[*args, *kwargs.values()])


def _may_start(tape: Tape, input: torch.Tensor) -> bool:
    is_wanted = tape.is_open and (tape.savings.padding or tape.savings.attention)
    return is_pending(input) or (is_wanted and input.ndim > 2)


@rule("softmax log_softmax")
def softmax(tape: Tape, func: Any, input: Any, dim: Any = None, *args: Any, **kw: Any) -> Deferred:
    _require_last(input, dim)

    def function(rows: torch.Tensor) -> Any:
        return func(rows, -1, *args, **kw)

    if func.__name__ == "softmax" and (weights := written_out.normalized(tape, input, function)):
        return weights[0]
    return row_wise(tape, function, [input], along_last=True)


@rule("sum mean amax amin argmax logsumexp var std")
def reduce(tape: Tape, func: Any, input: Any, dim: Any = None, *args: Any, **kw: Any) -> Any:
    if averaged := written_out.averaged(tape, func, input, dim, args or kw):
        return averaged[0]
    _require_last(input, dim)
    if args and func.__name__ in ("var", "std"):
        raise NoRule
    (keeps,) = args or [kw.pop("keepdim", False)]
    result = row_wise(tape, lambda rows: func(rows, dim=-1, keepdim=True, **kw), [input], True)
    return result if keeps else views.rearrange(tape, torch.squeeze, result, -1)


@rule("normalize")
def normalize(tape: Tape, func: Any, input: Any, dim: int, **kwargs: Any) -> Deferred:
    _require_last(input, dim)
    if kwargs.get("out") is not None:
        raise NoRule
    return row_wise(tape, partial(func, dim=-1, **kwargs), [input], along_last=True)


@rule("gather")
def gather(tape: Tape, func: Any, input: Any, dim: int, index: torch.Tensor) -> Deferred:
    _require_last(input, dim)
    if index.shape[:-1] != input.shape[:-1]:
        raise NoRule
    return row_wise(tape, lambda rows, at: rows.gather(-1, at), [input, index], along_last=True)


@rule("cat concat concatenate")
def cat(tape: Tape, func: Any, tensors: Sequence[Any], dim: int = 0) -> Any:
    # An empty cache is such a tensor, which `cat` skips.
    parts = [each for each in tensors if each.shape != (0,)]
    if len({each.dtype for each in tensors}) > 1:
        dtype = torch.cat([torch.empty(0, dtype=each.dtype) for each in tensors]).dtype
        parts = [views.cast(tape, torch.Tensor.to, each, dtype) for each in parts]
    if len(parts) == 1:
        plain = torch.contiguous_format
        return views.reshape(tape, torch.clone, parts[0], memory_format=plain)
    _require_last(next(filter(is_pending, parts), None), dim)
    if len({each.shape[:-1] for each in parts}) > 1:
        raise NoRule
    return row_wise(tape, lambda *rows: torch.cat(rows, -1), parts, along_last=True)


@rule("stack")
def stack(tape: Tape, func: Any, tensors: Sequence[Any], dim: int = 0) -> Any:
    if dim not in (-1, tensors[0].ndim):
        raise NoRule
    return cat(tape, func, [views.rearrange(tape, torch.unsqueeze, t, -1) for t in tensors], -1)


def _require_last(input: Any, dim: Any) -> None:
    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not is_pending(input) or isinstance(dim, bool) or dims not in ([-1], [input.ndim - 1]):
        raise NoRule
