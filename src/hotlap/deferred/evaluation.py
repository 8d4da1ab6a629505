"""Computing rows: work back from those that are asked for to all that they need, then forward."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from hotlap.deferred.nodes import Needs, Node, RowMask, RowWise
from hotlap.deferred.tape import for_other_knobs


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
    _join_narrow_layers(steps)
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


def _join_narrow_layers(steps: list[_Step]) -> None:
    """Where each head has linear layers of its own, they become one product."""
    siblings: dict[object, list[int]] = defaultdict(list)
    for index, (node, need, _, _) in enumerate(steps):
        if isinstance(node, RowWise) and node.linear and node.sources[0].rows is None:
            (outputs, inputs), bias = node.linear[0].shape, node.linear[1]
            if 2 * outputs <= inputs:
                siblings[node.sources[0], node.ambient, bias is None, need.tobytes()].append(index)
    for indices in (each for each in siblings.values() if len(each) > 1):
        nodes, need = [steps[index].node for index in indices], steps[indices[0]].need
        results: list[torch.Tensor] = []
        for place, index in enumerate(indices):
            compute = partial(_part_of_product, nodes, need, results, place)
            steps[index] = steps[index]._replace(compute=compute)


def _part_of_product(
    nodes: list[Any], need: RowMask, results: list[torch.Tensor], place: int
) -> torch.Tensor:
    if not results:
        weights, biases = zip(*(node.linear for node in nodes), strict=True)
        rows = nodes[0].sources[0].take(np.flatnonzero(need))
        weight, bias = torch.cat(weights), None if biases[0] is None else torch.cat(biases)
        with for_other_knobs():
            product = F.linear(rows, weight, bias)
        results += product.split(list(map(len, weights)), -1)
    return results[place]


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
