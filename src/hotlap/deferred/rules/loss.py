"""Cross-entropy reads only the logits that have a label."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from hotlap.deferred.evaluation import evaluate
from hotlap.deferred.kernels import LOGITS_IN_A_CHUNK, chunked_loss
from hotlap.deferred.layout import NoRule, matrix, split_for
from hotlap.deferred.nodes import RowMask, RowWise, Source, index_on, spread
from hotlap.deferred.operands import is_pending, rule, source_of
from hotlap.deferred.rules import views
from hotlap.deferred.tape import Tape
from hotlap.deferred.tensor import made_real


@rule("cross_entropy nll_loss")
def cross_entropy(tape: Tape, func: Any, input: Any, target: Any, **options: Any) -> torch.Tensor:
    if not is_pending(input) or input.ndim < 2 or target.is_floating_point():
        raise NoRule
    is_legacy = options["size_average"] is not None or options["reduce"] is not None
    if is_legacy or target.shape != input.shape[:1] + input.shape[2:]:
        raise NoRule
    logits = views.rearrange(tape, torch.movedim, input, 1, -1)
    tokens, shape = tuple(target.shape), tuple(logits.shape)
    source = source_of(tape, logits, split_for(shape, (matrix(tokens, shape[-1:]),)))
    target, options = made_real((target, options))
    labelled = (target != options["ignore_index"]).flatten().cpu().numpy()
    ids = np.flatnonzero(labelled)
    labels = target.flatten()[index_on(target.device, ids)]
    tape.has_loss = input.tape.has_loss = True
    may_chunk = tape.savings.chunks and func is F.cross_entropy and options["weight"] is None
    may_chunk &= options["reduction"] != "none" and len(ids) * shape[-1] > LOGITS_IN_A_CHUNK
    if may_chunk and (total := _in_chunks(source, labelled, labels, options)) is not None:
        return total / len(ids) if options["reduction"] == "mean" else total
    evaluate([source.needs(labelled)])
    loss: torch.Tensor = func(source.take(ids), labels, **options)
    if options["reduction"] != "none":
        return loss
    return spread(loss, ids, math.prod(tokens)).view(tokens)


def _in_chunks(
    logits: Source, need: RowMask, labels: torch.Tensor, options: Any
) -> torch.Tensor | None:
    """The summed loss, where the logits come straight from a linear layer."""
    ids, dtype, node = np.flatnonzero(need), None, logits.node
    skipped = []
    while True:
        skipped.append(node)
        if not isinstance(node, RowWise) or node.pieces or logits.is_detached:
            return None
        if logits.in_row != matrix((), logits.in_row.shape[-1:]):
            return None
        ids = ids if logits.rows is None else logits.rows[ids]
        if not node.is_cast:
            break
        dtype = dtype or node.function.keywords["dtype"]
        logits, node = node.sources[0], node.sources[0].node
    if not node.linear or logits.in_row.shape != node.linear[0].shape[:1]:
        return None
    for each in skipped:
        each.is_skipped = True
    hidden, need = node.sources[0], np.zeros(node.rows, bool)
    need[ids] = True
    evaluate([hidden.needs(need)])
    node.tape.done_work += node.work * len(ids)
    node.tape.done_logits += len(ids)
    node.tape.chunked_losses += 1

    def loss(values: torch.Tensor, rows: slice) -> torch.Tensor:
        return F.cross_entropy(values.to(dtype), labels[rows], **options | {"reduction": "sum"})

    has_grad = torch.is_grad_enabled() and node.ambient.has_grad
    with node.tape.own_modes(), node.ambient.restored(), torch.set_grad_enabled(has_grad):
        return chunked_loss(loss, hidden.take(ids), *node.linear)
