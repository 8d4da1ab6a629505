"""Attention as a node. A query needs only the keys that its mask lets it see."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from hotlap.deferred import ragged
from hotlap.deferred.grouping import Grouping, Groups
from hotlap.deferred.kernels import attend
from hotlap.deferred.layout import NoRule, RowIds, Split, layout_of, reshaped, split_into
from hotlap.deferred.masks import Mask, gathered
from hotlap.deferred.nodes import Given, Node, Plan, Ref, RowMask, Source, index_on
from hotlap.deferred.operands import compact, is_pending, kept, ref_of, rule
from hotlap.deferred.tape import Ambient, Tape, for_other_knobs
from hotlap.deferred.tensor import Deferred

_REMEMBERED_GROUPINGS = 4


class Terms(NamedTuple):
    """What attention takes beside queries, keys and values. The tensors broadcast to the scores."""

    scale: float
    bias: torch.Tensor | None = None
    allowed: torch.Tensor | None = None
    dropout: float = 0.0
    # It multiplies the weights.
    factor: torch.Tensor | None = None


# Attention as the model wrote it: its weights, and the nodes on the way to them.
Written = tuple[Ref, Sequence[Any]]


@rule("scaled_dot_product_attention")
def fused_attention(
    tape: Tape,
    func: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Deferred:
    inputs, ambient = (query, key, value), Ambient.now(query.device.type)
    (dtype,) = {ambient.product_dtype(each.dtype) for each in inputs}
    same = 3 if enable_gqa and query.ndim == 4 and not query.shape[1] % key.shape[1] else 2
    fits = query.shape[:-same] == key.shape[:-same] and key.shape[:-1] == value.shape[:-1]
    if query.ndim < 3 or not fits or query.shape[-1] != key.shape[-1]:
        raise NoRule
    if not any(map(is_pending, inputs)) or (is_causal and attn_mask is not None):
        raise NoRule
    mask = None if attn_mask is None else compact(kept(attn_mask))
    shape = (*query.shape[:-1], key.shape[-2])
    if is_causal:
        mask = torch.ones(shape[-2:], dtype=torch.bool, device=query.device).tril()
    terms = Terms(query.shape[-1] ** -0.5 if scale is None else scale, dropout=dropout_p)
    if mask is not None:
        mask.expand(shape)  # raises if it doesn't fit
        is_bias = mask.dtype != torch.bool
        terms = terms._replace(bias=mask) if is_bias else terms._replace(allowed=mask)
    refs = [ref_of(tape, each) for each in inputs]
    if dropout_p:
        tape.draws()
    # The fused kernels lay out their result as the queries are.
    is_fused = not ((dropout_p and query.is_cpu) or (mask is not None and mask.requires_grad))
    like = query if is_fused and query.ndim == 4 and query.shape[-1] == value.shape[-1] else None
    return attention(tape, refs[0], refs[1], refs[2], terms, dtype, [*inputs, mask], like=like)


def attention(
    tape: Tape,
    query: Ref,
    key: Ref,
    value: Ref,
    terms: Terms,
    dtype: torch.dtype,
    inputs: Sequence[Any],
    written: Written | None = None,
    like: torch.Tensor | None = None,
) -> Deferred:
    node = Attention(tape, (query, key, value), terms, written)
    shape = (*query.layout.shape[:-1], value.layout.shape[-1])
    layout = reshaped(layout_of(node.split), shape)
    has_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    meta = torch.empty(shape, dtype=dtype, device="meta")
    if like is not None:
        meta = torch.empty_like(
            torch.empty_strided(shape, like.stride(), dtype=dtype, device="meta")
        )
    return Deferred.of(Ref(node, layout), meta, has_grad)


class Attention(Node):
    def __init__(
        self, tape: Tape, inputs: Sequence[Ref], terms: Terms, written: Written | None
    ) -> None:
        query, key, value = inputs
        *batch, self._length, _ = query.layout.shape
        self._batch, self._key_length = tuple(batch), key.layout.shape[-2]
        self._samples = _count_samples(inputs)
        super().__init__(tape, self._samples * self._length, query.node.device)
        self._heads = math.prod(batch) // self._samples
        self.split = _by_token(self._samples, self._heads, self._length, value.layout.shape[-1])
        self.sources = [self._source(each) for each in inputs]
        self.terms: Any = Terms(*(self._by_head(t) if torch.is_tensor(t) else t for t in terms))  # type: ignore[arg-type]
        self._written = written and (*written, value)
        self.is_indivisible = not tape.savings.padding

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.terms is None or bool(self.terms.dropout)

    def _by_head(self, tensor: torch.Tensor) -> torch.Tensor:
        """As [samples, heads, queries, keys], in which a size may be one."""
        tensor = tensor[(None,) * (len(self._batch) + 2 - tensor.ndim)]
        batch, last = tensor.shape[:-2], tensor.shape[-2:]
        if math.prod(batch) == 1:
            return tensor.reshape(1, 1, *last)
        if self._batch == (self._samples, self._heads):
            return tensor
        return tensor.expand(*self._batch, *last).reshape(self._samples, self._heads, *last)

    def plan(self, need: RowMask) -> Plan:
        asked = need.reshape(self._samples, self._length)
        if self._written and (reason := self._why_as_written(asked)):
            self.tape.obstacle = self.tape.obstacle or reason
            weights, _, value = self._written
            return [weights.needs(), value.needs()], partial(self._as_written, need)
        if not need.any():
            keys, compute = np.zeros(self._samples * self._key_length, bool), self._nothing
        elif need.all() and (self.is_indivisible or self._mask.seen.all()):
            keys, compute = np.ones(self._samples * self._key_length, bool), self._whole
        else:
            grouping = self._grouping(asked)
            keys, compute = grouping.keys.ravel(), partial(self._packed, grouping)
        query, key, values = self.sources
        return [query.needs(need), key.needs(keys), values.needs(keys)], compute

    def real_rows(self, of_sources: list[RowMask]) -> RowMask:
        if self._length != self._key_length:
            return of_sources[0]
        seen = np.broadcast_to(self._mask.seen, (self._samples, self._length))
        real: RowMask = of_sources[0] & seen.ravel()
        return real

    def release_inputs(self) -> None:
        self.sources, self.terms, self._written = (), None, None
        vars(self).pop("_mask", None)

    def _source(self, ref: Ref) -> Source:
        *batch, length, width = ref.layout.shape
        split = _by_token(self._samples, math.prod(batch) // self._samples, length, width)
        if isinstance(ref.node, Given):  # which can have any rows
            rows = ref.dense().reshape(split.shape).transpose(1, 2).flatten(0, 1)
            return Ref(Given(self.tape, rows), layout_of(split)).source(split)
        return ref._replace(layout=reshaped(ref.layout, split.shape)).source(split)

    @cached_property
    def _mask(self) -> Mask:
        bias, allowed = self.terms.bias, self.terms.allowed
        if bias is None or allowed is None:
            tensor, last = allowed if bias is None else bias, self.tape.mask
            is_shared = last and last.is_of(tensor, self._key_length)
            mask: Mask = last if is_shared else Mask(tensor, self._key_length)
            self.tape.mask = None if tensor is None or tensor.requires_grad else mask
            return mask
        with self.ambient.restored():
            return Mask(torch.where(allowed, bias, -torch.inf), self._key_length)

    def _why_as_written(self, asked: RowMask) -> str:
        assert self._written
        steps = self._written[1]
        is_held = any(step.is_claimed or step.pieces for step in steps)
        is_shared = is_held or steps[-1].uses.count > 1
        if (is_shared and self.terms.dropout) or (is_held and self.ambient.has_grad):
            return "the job keeps the attention weights"
        # What such a query gets depends on how the mask was written: NaN, or an average.
        return "a mask hides every key from some queries" * bool((self._mask.blind & asked).any())

    def _grouping(self, asked: RowMask) -> Grouping:
        known, visible = self.tape.groupings, self._mask.visible
        for each in known:
            is_alike = each.visible is visible or np.array_equal(each.visible, visible)
            if is_alike and np.array_equal(each.need, asked):
                return each  # type: ignore[no-any-return]
        grouping = Grouping(asked, visible, self._heads, in_one=self.device.type != "cpu")
        known[:] = [grouping, *known][:_REMEMBERED_GROUPINGS]
        return grouping

    def _as_written(self, need: RowMask) -> torch.Tensor:
        assert self._written
        weights, _, value = self._written
        result = (weights.dense() @ value.dense()).reshape(self.split.shape)
        return result.transpose(1, 2).flatten(0, 1)[index_on(self.device, need)]

    def _nothing(self) -> torch.Tensor:
        """It still depends on its inputs, which get gradients of zero and not none."""
        query, key, value = (each.take(np.zeros(0, np.int64)) for each in self.sources)
        mask = self._mask.tensor
        total = query.sum() + key.sum() + (0 if mask is None else mask[:0].sum())
        result = value.repeat_interleave(self._heads // value.shape[1], 1) + total
        return result.to(self.ambient.product_dtype(value.dtype))

    def _whole(self) -> torch.Tensor:
        lengths = self._length, self._key_length, self._key_length
        query, key, value = (
            source.take(np.arange(self._samples * length)).unflatten(0, (-1, length))
            for source, length in zip(self.sources, lengths, strict=True)
        )
        is_causal = self._mask.is_causal(self._length)
        mask = None if is_causal else self._mask.tensor
        return self._attend(query, key, value, mask, self.terms.factor, is_causal)

    def _packed(self, grouping: Grouping) -> torch.Tensor:
        terms, ambient = self.terms, self.ambient
        is_plain = not (terms.dropout or ambient.autocast) and terms.factor is None
        if is_plain and self.device.type == "cpu" and not self._needs_gradient():
            spans = grouping.spans if self._mask.is_plain and ragged.kernel() else None
            rows = map(np.flatnonzero, (grouping.need, grouping.keys, grouping.keys))
            inputs = list(map(Source.take, self.sources, rows)) if spans else []
            if spans and ragged.suits(*inputs):
                self.tape.fused_attentions += bool(self._written)
                return ragged.attend(inputs[0], inputs[1], inputs[2], spans, terms.scale)
        return self._grouped(grouping.by_length)

    def _needs_gradient(self) -> bool:
        return self.ambient.has_grad and any(each.node.data.requires_grad for each in self.sources)

    def _grouped(self, grouping: Groups) -> torch.Tensor:
        groups, factor = grouping.groups, self.terms.factor

        def by_group(source: Source, rows: RowIds, positions: list[RowIds]) -> list[torch.Tensor]:
            parts = source.take(rows).split([each.size for each in positions])
            return [t.unflatten(0, each.shape) for t, each in zip(parts, positions, strict=True)]

        query, key, value = self.sources
        results = map(
            self._attend,
            by_group(query, grouping.query_rows, [each.queries for each in groups]),
            by_group(key, grouping.key_rows, [each.keys for each in groups]),
            by_group(value, grouping.key_rows, [each.keys for each in groups]),
            self._mask.of_groups(grouping, self.device),
            [None] * len(groups) if factor is None else gathered(factor, grouping),
        )
        together = next(results) if len(groups) == 1 else torch.cat(list(results))
        return together.index_select(0, index_on(self.device, grouping.results))

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        factor: torch.Tensor | None,
        is_causal: bool = False,
    ) -> torch.Tensor:
        """From [samples, tokens, heads, features] to a row for each query."""
        if mask is not None and mask.dtype not in (torch.bool, torch.float32):
            mask = mask.to(query.dtype)
        elif mask is not None and mask.is_floating_point() and query.dtype == torch.float64:
            mask = mask.double()
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        terms = {"scale": self.terms.scale, "dropout": self.terms.dropout, "factor": factor}
        self.tape.fused_attentions += bool(self._written)
        with for_other_knobs():
            result = attend(query, key, value, mask, is_causal=is_causal, **terms)
        return result.transpose(1, 2).flatten(0, 1)


def _count_samples(inputs: Sequence[Ref]) -> int:
    """The batch dimensions run over samples, and then over heads."""
    deferred = next((each for each in inputs if not isinstance(each.node, Given)), None)
    if deferred is None:
        return inputs[0].layout.shape[0]
    batch = chain(*deferred.layout.dims[:-2])
    return math.prod(each.size for each in takewhile(lambda factor: factor.row_step, batch))


def _by_token(*shape: int) -> Split:
    is_token = (True, False, True, False)
    return split_into(tuple((each,) for each in zip(shape, is_token, strict=True)))
