"""Computing rows: work back from those that are asked for to all that they need, then forward."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from hotlap.deferred.nodes import Needs, Node, RowMask


class _Step(NamedTuple):
    node: Node
    need: RowMask
    inputs: list[Node]
    compute: Callable[[], torch.Tensor]


def evaluate(asked: Needs) -> None:
    """Afterwards these nodes hold at least those rows."""
    if not (steps := _plan(asked)):
        return
    tape = steps[0].node.tape
    if not tape.is_open and any(step.node.pieces and step.node.work for step in steps[1:]):
        # Padding is being read, perhaps one layer at a time. One pass serves all such reads.
        steps = _plan(asked + _still_shown(tape.families))
    readers = Counter(node for step in steps for node in step.inputs)
    readers.update(node for node, _ in asked)
    with tape.own_modes(), ExitStack() as stack:
        if random := next((step.node for step in steps if step.node.is_random), None):
            stack.enter_context(random.tape.own_draws(random.device))
        pending = (steps.pop() for _ in range(len(steps)))
        for ambient, some in groupby(pending, key=lambda step: step.node.ambient):
            with ambient.restored():
                for step in some:
                    _run(step, readers)


def real_rows(nodes: Iterable[Node]) -> dict[Node, RowMask]:
    """The rows that aren't padding, of these nodes and all before them."""
    seen, waiting = set(nodes := list(nodes)), nodes
    while waiting:
        earlier = {source.node for source in waiting.pop().sources} - seen
        seen |= earlier
        waiting += earlier
    found: dict[Node, RowMask] = {}
    for node in sorted(seen, key=lambda node: node.order):
        masks = [found[s.node] if s.rows is None else found[s.node][s.rows] for s in node.sources]
        found[node] = node.real_rows(masks) if masks else node.all_rows()
    return found


def _plan(asked: Needs) -> list[_Step]:
    """The last step comes first. A node with no needed row still runs, for gradients of zero."""
    needs: dict[Node, RowMask] = {}
    latest: list[tuple[int, Node]] = []
    steps: list[_Step] = []
    while True:
        for node, need in asked:
            if node not in needs:
                needs[node] = need
                heapq.heappush(latest, (-node.order, node))
            elif needs[node] is not need:
                needs[node] = needs[node] | need
        if not latest:
            return steps
        (_, node), asked = heapq.heappop(latest), []
        need = node.missing(node.all_rows() if node.is_indivisible else needs[node])
        if not node.pieces or need.any():
            asked, compute = node.plan(need)
            steps.append(_Step(node, need, [each for each, _ in asked], compute))


def _run(step: _Step, readers: Counter[Node]) -> None:
    node, ids = step.node, np.flatnonzero(step.need)
    node.store(ids, step.compute())
    node.tape.done_work += node.work * len(ids)
    node.tape.done_logits += node.is_output_layer * len(ids)
    if node.is_complete and (node.is_claimed or node.is_random):
        node.release_inputs()
    for earlier in step.inputs:
        readers[earlier] -= 1
        if not (readers[earlier] or earlier.is_claimed or earlier.is_random) and earlier.sources:
            earlier.forget()


def _still_shown(families: Iterable[object]) -> Needs:
    refs = (getattr(family, "ref", None) for family in families)
    return [ref.needs() for ref in refs if ref and not ref.node.is_output_layer]
