"""Recognising attention that is written out: a product, a scale, masks, softmax and a product.

Each step is deferred as it was written, so that whoever reads the weights gets them. Beside that
it notes what it adds up to, and the last product becomes one attention node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from hotlap.deferred.attention import Terms, attention
from hotlap.deferred.layout import NoRule, matrix, split_for
from hotlap.deferred.nodes import Node, Ref, Whole
from hotlap.deferred.operands import (
    compact,
    functions_named,
    is_pending,
    kept,
    ref_of,
    result_of,
    rule,
)
from hotlap.deferred.tape import Ambient, Tape
from hotlap.deferred.tensor import Deferred

# A score that is replaced by this or less gets no weight.
_HIDING = -1e4
_MULTIPLYING, _DIVIDING = functions_named("mul multiply"), functions_named("div divide true_divide")
_ADDING, _FILLING = functions_named("add"), functions_named("masked_fill")

# The result, if the step belongs to the pattern. A tensor can't be tested for truth.
Found = tuple[Deferred] | None


@dataclass(frozen=True)
class Scores:
    query: Ref
    key: Ref
    terms: Terms
    dtype: torch.dtype
    # The highest value that a mask has filled in.
    filled: float = -float("inf")
    is_normalized: bool = False
    # The steps so far. The user may ask for the gradient of any.
    steps: tuple[Node, ...] = ()


@rule("baddbmm", starts=True)
def baddbmm(
    tape: Tape, func: Any, input: Any, batch1: Any, batch2: Any, beta: float = 1, alpha: float = 1
) -> Deferred:
    scores = product(tape, batch1, batch2)
    if alpha != 1:
        scores = _required(adjusted(tape, torch.mul, (scores, alpha), {}))
    if not beta:
        return scores
    bias = kept(input).to(scores.dtype)
    return _required(adjusted(tape, torch.add, (scores, bias if beta == 1 else bias * beta), {}))


def product(tape: Tape, left: torch.Tensor, right: torch.Tensor) -> Deferred:
    if not (tape.is_open and (tape.savings.padding or tape.savings.attention)):
        raise NoRule
    ambient = Ambient.now(left.device.type)
    (dtype,) = {ambient.product_dtype(each.dtype) for each in (left, right)}
    fits = left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]
    if left.ndim < 3 or not (fits and dtype.is_floating_point and left.numel() and right.numel()):
        raise NoRule
    if (scores := _scores_of(left)) and scores.is_normalized:
        weights, value = ref_of(tape, left), ref_of(tape, right)
        written = weights, (*scores.steps, weights.node)
        given = [left, right]
        return attention(tape, scores.query, scores.key, value, scores.terms, dtype, given, written)
    query, turned = ref_of(tape, left), ref_of(tape, _turned(right))
    key = turned._replace(layout=_turned_layout(turned)) if is_pending(right) else turned
    like = torch.empty(*left.shape[:-1], right.shape[-1], dtype=dtype, device="meta")
    node = Whole(tape, like, lambda query, key: query @ key.mT, [query, key])
    node.scores = Scores(query, key, Terms(scale=1.0), dtype)
    return _result(node, like, [left, right])


def adjusted(tape: Tape, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Found:
    """An elementwise step that scales or masks the scores."""
    place = next((index for index, each in enumerate(args) if _scores_of(each)), None)
    if place is None or kwargs or len(args) < 2:
        return None
    tensor, others = args[place], [*args[:place], *args[place + 1 :]]
    if any(map(is_pending, others)):
        return None
    others = [
        compact(each) if isinstance(each, torch.Tensor) else each for each in map(kept, others)
    ]
    shapes = [each.shape for each in others if isinstance(each, torch.Tensor)]
    if torch.broadcast_shapes(tensor.shape, *shapes) != tensor.shape:
        return None
    if not (scores := _after(_scores_of(tensor), func, place, others)):
        return None

    def function(values: torch.Tensor) -> Any:
        return func(*others[:place], values, *others[place:])

    last = others[-1] if func in (*_ADDING, *_MULTIPLYING) else 1
    return _step(tape, tensor, function, scores, torch.result_type(tensor.meta, last), others)


def _after(scores: Any, func: Any, place: int, others: list[Any]) -> Scores | None:
    terms, (first, *_), number = scores.terms, others, _number(others[-1])
    if func in _MULTIPLYING or (func in _DIVIDING and place == 0 and number):
        by = first if number is None else number if func in _MULTIPLYING else 1 / number
        if scores.is_normalized:
            factor = by if terms.factor is None else terms.factor * by
            is_tensor = isinstance(factor, torch.Tensor)
            return replace(scores, terms=terms._replace(factor=factor)) if is_tensor else None
        if number is None or by <= 0 or scores.filled * by > _HIDING:
            return None
        bias = None if terms.bias is None else terms.bias * by
        terms = terms._replace(scale=terms.scale * by, bias=bias)
        return replace(scores, terms=terms, filled=scores.filled * by)
    if scores.is_normalized:
        return None
    if func in _ADDING and isinstance(first, torch.Tensor) and first.is_floating_point():
        bias = first if terms.bias is None else terms.bias + first
        return replace(scores, terms=terms._replace(bias=bias))
    is_filling = (func in _FILLING and place == 0) or (func is torch.where and place == 1)
    if not is_filling or number is None or number > _HIDING or first.dtype != torch.bool:
        return None
    allowed = first if func is torch.where else ~first
    allowed = allowed if terms.allowed is None else terms.allowed & allowed
    terms = terms._replace(allowed=allowed)
    return replace(scores, terms=terms, filled=max(scores.filled, number))


def normalized(tape: Tape, tensor: Deferred, softmax: Callable[..., Any]) -> Found:
    if not (scores := _scores_of(tensor)) or scores.is_normalized:
        return None
    dtype = softmax(torch.empty(0, 1, dtype=tensor.dtype, device=tensor.device)).dtype
    return _step(tape, tensor, softmax, replace(scores, is_normalized=True), dtype)


def dropped(tape: Tape, tensor: Deferred, p: float) -> Found:
    if not (scores := _scores_of(tensor)) or not scores.is_normalized or scores.terms.dropout:
        return None
    scores = replace(scores, terms=scores.terms._replace(dropout=p))
    return _step(tape, tensor, partial(F.dropout, p=p), scores, tensor.dtype)


def converted(tape: Tape, tensor: Deferred, cast: Callable[..., Any], dtype: torch.dtype) -> Found:
    if not (scores := _scores_of(tensor)) or not dtype.is_floating_point:
        return None
    is_rounded = torch.finfo(dtype).eps > torch.finfo(scores.dtype).eps
    return None if is_rounded else _step(tape, tensor, cast, scores, dtype)


def averaged(tape: Tape, func: Any, tensor: Any, dim: Any, more: object) -> Found:
    """nn.MultiheadAttention returns the heads' mean weights, which few callers read."""
    if func.__name__ != "mean" or more or not is_pending(tensor) or tensor.ndim != 4 or dim != 1:
        return None
    if not isinstance(weights := tensor.ref.node, Whole):
        return None
    like = torch.empty_like(tensor.meta[:, 0])
    node = Whole(tape, like, partial(torch.mean, dim=1), [tensor.ref])
    node.held = weights.claim()
    return (_result(node, like, [tensor]),)


def _step(
    tape: Tape,
    tensor: Deferred,
    function: Callable[..., Any],
    scores: Scores,
    dtype: torch.dtype,
    others: Sequence[Any] = (),
) -> Found:
    like = torch.empty(tensor.shape, dtype=dtype, device="meta")
    node = Whole(tape, like, function, [tensor.used()])
    node.scores = replace(scores, steps=(*scores.steps, tensor.ref.node))
    return (_result(node, like, [tensor, *others]),)


def _result(node: Whole, like: torch.Tensor, inputs: Sequence[Any]) -> Deferred:
    result = result_of(node, split_for(tuple(like.shape), ()), like.dtype, inputs)
    node.uses = result.lineage[0]
    return result


def _scores_of(tensor: object) -> Any:
    if not is_pending(tensor) or not isinstance(node := tensor.ref.node, Whole) or not node.scores:
        return None
    query, key = node.scores.query.layout.shape, node.scores.key.layout.shape
    is_as_made = tensor.ref.layout == matrix(query[:-1], key[-2:-1]) and not tensor.ref.is_detached
    return node.scores if is_as_made and node.ambient.has_current_grad_mode() else None


def _turned(keys: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor of keys gets its tokens as rows."""
    return keys if is_pending(keys) else kept(keys).mT


def _turned_layout(ref: Ref) -> Any:
    count = len(ref.layout.dims)
    return ref.layout.permuted([*range(count - 2), count - 1, count - 2])


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(value) if value.ndim == 0 and not value.requires_grad else None
    return float(value)


def _required(found: Found) -> Deferred:
    if not found:
        raise NoRule
    return found[0]
