"""Turning a function's arguments into the sources of a node, and the node into a tensor."""

import math
from collections.abc import Callable, Sequence
from types import GetSetDescriptorType
from typing import Any, TypeGuard

import torch

from hotlap.deferred.layout import NoRule, Split, layout_of, matrix, separated, split_for
from hotlap.deferred.nodes import Given, Node, Ref, RowWise, Source
from hotlap.deferred.tape import Tape
from hotlap.deferred.tensor import Deferred, made_real
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.weight_watch import copy_on_write

Rule = Callable[..., Any]
# Each takes the tape, the function and its arguments, and may raise NoRule.
RULES: dict[Any, Rule] = {}
# Those that can begin deferring, on ordinary tensors.
STARTERS: set[Any] = set()

_OWNERS = (torch, torch.Tensor, torch.nn.functional, torch._C._nn)


def functions_named(names: str) -> list[Any]:
    """As functions and as methods. Properties are called through their `__get__`."""
    found: list[Any] = [getattr(owner, name, None) for name in names.split() for owner in _OWNERS]
    getters = [each.__get__ for each in found if isinstance(each, GetSetDescriptorType)]
    return [*filter(callable, found), *getters]


def rule(names: str, starts: bool = False) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions_named(names), handler))
        STARTERS.update(functions_named(names) if starts else ())
        return handler

    return register


def is_pending(value: object) -> TypeGuard[Deferred]:
    return isinstance(value, Deferred) and value.is_pending


def kept(value: Any) -> Any:
    """A tensor as it is now, whatever is written to it before a node reads it."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = made_real(value) if isinstance(value, Deferred) else value
    if not has_plain_memory(tensor) or tensor.device.type not in ("cpu", "cuda"):
        raise NoRule
    return copy_on_write(tensor)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """With a size of one in each dimension that was expanded."""
    if 0 not in tensor.stride() or tensor.requires_grad:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def ref_of(tape: Tape, tensor: torch.Tensor) -> Ref:
    if is_pending(tensor):
        return tensor.used()
    tokens, width = tuple(tensor.shape[:-1]), tensor.shape[-1]
    return Ref(Given(tape, kept(tensor).reshape(-1, width)), matrix(tokens, (width,)))


def source_of(tape: Tape, tensor: torch.Tensor, split: Split) -> Source:
    if is_pending(tensor):
        source = tensor.ref.source(split)
        tensor.used()
        return source
    tensor = compact(kept(tensor))
    sizes = (1,) * (len(split.shape) - tensor.ndim) + tensor.shape
    pairs = zip(sizes, split.parts, strict=True)
    tensor = tensor.reshape([1 if size == 1 else n for size, parts in pairs for n, _ in parts])
    tensor, count = tensor.permute(split.order), len(split.tokens)
    tokens, features = tuple(tensor.shape[:count]), tuple(tensor.shape[count:])
    node = Given(tape, tensor.reshape(math.prod(tokens), *features))
    return Source(node, *separated(matrix(tokens, features), split.tokens_first, node.rows))


def row_wise(
    tape: Tape,
    function: Callable[..., torch.Tensor],
    operands: Sequence[torch.Tensor],
    along_last: bool = False,
    result: tuple[int, torch.dtype] | None = None,
    weights: Sequence[Any] = (),
) -> Deferred:
    """`function` takes some tokens of each operand, as [tokens, *features].

    It treats each element alone, or else works `along_last` dimension. A `result` of known width
    and type spares trying it on no tokens.
    """
    shapes = [(*each.shape[:-1], 1) if along_last else each.shape for each in operands]
    shape = tuple(shapes[0] if len(set(shapes)) == 1 else torch.broadcast_shapes(*shapes))
    if not all(each.ndim and each.numel() for each in operands):
        raise NoRule
    split = split_for(shape, tuple(each.ref.layout for each in operands if is_pending(each)))
    splits = [split.with_width(each.shape[-1]) if along_last else split for each in operands]
    if not tape.is_open and all(_is_selection(t) for t in operands if is_pending(t)):
        raise NoRule
    if result is None:
        pairs = zip(operands, splits, strict=True)
        options = ((t.dtype, t.device, each.features) for t, each in pairs)
        tried = function(*(torch.empty(0, *size, dtype=d, device=at) for d, at, size in options))
        result = tried.shape[-1], tried.dtype
    sources = [source_of(tape, *each) for each in zip(operands, splits, strict=True)]
    node = RowWise(tape, math.prod(split.tokens), function, sources)
    split = split.with_width(result[0]) if along_last else split
    like = next((each for each in operands if each.shape == shape and not along_last), None)
    return result_of(node, split, result[1], [*operands, *weights], like)


def _is_selection(tensor: Deferred) -> bool:
    """The job has picked out a few tokens, such as the last, so there is no more to wait for."""
    return 2 * math.prod(tensor.ref.split.tokens) < tensor.ref.node.rows


def result_of(
    node: Node,
    split: Split,
    dtype: torch.dtype,
    inputs: Sequence[Any],
    like: torch.Tensor | None = None,
) -> Deferred:
    if like is None or like.is_contiguous():
        meta = torch.empty(split.shape, dtype=dtype, device="meta")
    else:
        meta = torch.empty_like(
            torch.empty_strided(like.shape, like.stride(), device="meta"), dtype=dtype
        )
    has_grad = dtype.is_floating_point and torch.is_grad_enabled()
    has_grad = has_grad and any(getattr(each, "requires_grad", False) for each in inputs)
    return Deferred.of(Ref(node, layout_of(split)), meta, has_grad)
