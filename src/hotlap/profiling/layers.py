"""From figures for each call to the rows of the layer tree and of the call order."""

import heapq
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hotlap.profiling import counting
from hotlap.profiling.call_tree import Call, CallTree
from hotlap.profiling.counting import Counts
from hotlap.profiling.layer_times import LayerTimes, padded
from hotlap.profiling.roofline import limit_of
from hotlap.profiling.sites import Site
from hotlap.results.profile import CallRow, Layer, Peaks

# Shares of all layers' time.
_HEAVY = 0.01
_HOT = 0.02
_HOT_OVER_MEAN = 2.0
_MOST_HOT = 8


@dataclass
class _Row:
    path: str
    type: str
    parent: str | None
    site: Site | None = None


def layer_rows(
    sites: list[Site], tree: CallTree, times: LayerTimes, counts: Counts, peaks: Peaks
) -> list[Layer]:
    rows = _rows(sites, tree)
    own, inclusive = _memberships(rows, tree)
    means, sample = times.means(), times.sample()
    counted = padded(counts.by_slot, len(means))
    calls = own @ np.array([times.counts[call.index] for call in tree.calls]) / times.steps

    def by_direction(members: sparse.csr_array, by_slot: np.ndarray) -> list[np.ndarray]:
        return [members @ by_slot[0::2], members @ by_slot[1::2]]

    seconds, own_seconds = by_direction(inclusive, means), by_direction(own, means)
    spread = [steps.std(axis=1) for steps in by_direction(inclusive, sample)]
    own_spread = [steps.std(axis=1) for steps in by_direction(own, sample)]
    work, own_work = by_direction(inclusive, counted), np.add(*by_direction(own, counted))
    layers, heavy = [], _HEAVY * means.sum()
    for i, row in enumerate(rows):
        inputs, outputs = counts.shapes.get(row.path, ([], []))
        layer = Layer(
            path=row.path,
            type=row.type,
            parent=row.parent,
            functional=row.site is None,
            block=row.site.block if row.site else None,
            calls=int(calls[i]) if calls[i].is_integer() else float(calls[i]),
            forward_seconds=float(seconds[0][i]),
            backward_seconds=float(seconds[1][i]),
            own_forward_seconds=float(own_seconds[0][i]),
            own_backward_seconds=float(own_seconds[1][i]),
            forward_spread=float(spread[0][i]),
            backward_spread=float(spread[1][i]),
            own_forward_spread=float(own_spread[0][i]),
            own_backward_spread=float(own_spread[1][i]),
            forward_flops=int(work[0][i, counting.FLOPS]),
            backward_flops=int(work[1][i, counting.FLOPS]),
            own_flops=int(own_work[i, counting.FLOPS]),
            parameters=sum(p.numel() for p in row.site.module.parameters()) if row.site else 0,
            saved_bytes=int(work[0][i, counting.SAVED]),
            input_shapes=inputs,
            output_shapes=outputs,
        )
        if layer.own_seconds > heavy and own_work[i, counting.CALLS]:
            flops, moved, operators = own_work[i, [counting.FLOPS, counting.MOVED, counting.CALLS]]
            layer.limit = limit_of(layer.own_seconds, flops, moved, operators, peaks)
        layers.append(layer)
    return layers


def call_rows(tree: CallTree, times: LayerTimes) -> list[CallRow]:
    """The model's innermost calls, in the order in which a step makes them."""
    means, spreads = times.means(), times.sample().std(axis=1)
    rows = [
        CallRow(
            path=call.path,
            type=_type_of(call.who),
            forward_seconds=float(means[call.forward_slot]),
            backward_seconds=float(means[call.backward_slot]),
            forward_spread=float(spreads[call.forward_slot]),
        )
        for call in tree.in_order()
        if not call.callees and times.counts[call.index] and not call.path.startswith(tree.top.path)
    ]
    total = sum(row.seconds for row in rows)
    for row in heapq.nlargest(_MOST_HOT, rows, lambda row: row.seconds):
        share = row.seconds / total
        row.hot = share > max(_HOT, min(_HOT_OVER_MEAN / len(rows), 0.6))
    return rows


def _type_of(who: Site | str) -> str:
    if isinstance(who, str):
        return who
    module = getattr(who.module, "_orig_mod", who.module)
    return str(getattr(module, "original_name", type(module).__name__))


def _rows(sites: list[Site], tree: CallTree) -> list[_Row]:
    """Parents before their children, and siblings in the order of their first calls."""
    found = {
        site.path: _Row(site.path, _type_of(site), site.parent.path if site.parent else None, site)
        for site in sites
    }
    found[tree.top.path] = _Row(tree.top.path, _type_of(tree.top.who), None)
    first_use: dict[str, int] = {}
    for call in tree.in_order():
        if call.caller:
            found.setdefault(call.path, _Row(call.path, _type_of(call.who), call.caller.path))
            path: str | None = call.path
            while path is not None and path not in first_use:
                first_use[path], path = len(first_use), found[path].parent
    first_use |= {"": -1, tree.top.path: len(first_use)}
    children: defaultdict[str | None, list[_Row]] = defaultdict(list)
    for row in sorted(found.values(), key=lambda row: first_use.get(row.path, len(first_use))):
        children[row.parent].append(row)
    ordered, pending = [], children[None][::-1]
    while pending:
        ordered.append(pending.pop())
        pending += reversed(children[ordered[-1].path])
    return ordered


def _memberships(rows: list[_Row], tree: CallTree) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Rows × calls: the calls that are a row's own, and those that it includes.

    A row includes what its children do, whoever calls them, and whatever it calls itself.
    """
    index = {row.path: i for i, row in enumerate(rows)}
    lineage: dict[str | None, frozenset[int]] = {None: frozenset()}
    for row in rows:
        lineage[row.path] = lineage[row.parent] | {index[row.path]}
    holders: dict[Call | None, frozenset[int]] = {}
    for call in tree.calls:  # callers come first
        above = frozenset() if call.caller in (None, tree.top) else holders[call.caller]
        holders[call] = above | lineage[call.path]

    def matrix(pairs: list[tuple[int, int]]) -> sparse.csr_array:
        shape = (len(rows), len(tree.calls))
        return sparse.csr_array((np.ones(len(pairs)), tuple(zip(*pairs, strict=True))), shape=shape)

    own = matrix([(index[call.path], call.index) for call in tree.calls])
    return own, matrix([(row, call.index) for call in tree.calls for row in holders[call]])
