"""An embedding whose table is also the output layer's weight.

PyTorch gives each use a gradient as large as the table, and adds them. Here the few rows that were
looked up are added to the output layer's.
"""

from typing import Any

import torch

from hotlap.deferred.layout import NoRule
from hotlap.deferred.operands import rule
from hotlap.deferred.tape import WIDE, Tape
from hotlap.deferred.tensor import Deferred


@rule("embedding", starts=True)
def embedding(
    tape: Tape, func: Any, input: torch.Tensor, weight: Any, padding_idx: int | None, **options: Any
) -> torch.Tensor:
    is_plain = not (options["max_norm"] or options["scale_grad_by_freq"] or options["sparse"])
    is_wide = weight.is_cpu and len(weight) >= WIDE * weight.shape[1] and tape.savings.logits
    if not (is_plain and is_wide and weight.requires_grad and torch.is_grad_enabled()):
        raise NoRule
    if isinstance(input, Deferred) or not isinstance(weight, torch.nn.Parameter):
        raise NoRule
    ignored = None if padding_idx is None else padding_idx % len(weight)
    rows: torch.Tensor
    rows, tape.tables[id(weight)] = _Lookup.apply(table_for(tape, weight), input, ignored)  # type: ignore[no-untyped-call]
    return rows


def table_for(tape: Tape, weight: torch.Tensor) -> torch.Tensor:
    """What a linear layer uses in place of this weight. Its gradient must be a new tensor."""
    return tape.tables.get(id(weight), weight)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, ids: torch.Tensor, ignored: int | None) -> Any:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.ignored = table.shape, ignored
        return torch.embedding(table, ids), table.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        of_rows, of_table = gradients
        if of_rows is None:
            return of_table, None, None
        ids, of_rows = ctx.saved_tensors[0].flatten(), of_rows.reshape(-1, ctx.shape[1])
        if ctx.ignored is not None:
            of_rows = of_rows.masked_fill((ids == ctx.ignored)[:, None], 0)
        of_table = of_rows.new_zeros(ctx.shape) if of_table is None else of_table
        add = of_table.index_add if torch.is_grad_enabled() else of_table.index_add_
        return add(0, ids, of_rows), None, None
