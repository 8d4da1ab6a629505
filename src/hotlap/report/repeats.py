"""Folding the blocks that a model repeats, such as a transformer's layers, into one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

from msgspec.structs import replace

from hotlap.results.profile import CallRow, Layer, Limit

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
# A block stays apart if one of its layers takes this many times as long as in the blocks like it,
# and the difference is this share of the model's time.
_SLOWER, _NOTICEABLE = 2.0, 0.02
_TIMES = ("forward_seconds", "backward_seconds", "own_forward_seconds", "own_backward_seconds")
_COUNTS = ("calls", "forward_flops", "backward_flops", "own_flops", "parameters", "saved_bytes")


@dataclass(frozen=True)
class HotSpot:
    """The calls of one layer, or of that layer in each repeated block."""

    name: str
    # Positions among the step's calls.
    indices: list[int]
    calls: list[CallRow]


def hot_spots(calls: Sequence[CallRow], layers: Sequence[Layer]) -> list[HotSpot]:
    names = folded_names(layers)
    spots: dict[str, HotSpot] = {}
    for index, call in enumerate(calls):
        name = names.get(call.path, call.path)
        spot = spots.setdefault(name, HotSpot(name, [], []))
        spot.indices.append(index)
        spot.calls.append(call)
    return [spot for spot in spots.values() if any(call.hot for call in spot.calls)]


def folded(layers: Sequence[Layer]) -> list[Layer]:
    """With each run of like blocks as one, whose times and counts are their sums."""
    names = folded_names(layers)
    merged: dict[str, Layer] = {}
    for layer in layers:
        path = names.get(layer.path, layer.path)
        if earlier := merged.get(path):
            sums = {key: getattr(earlier, key) + getattr(layer, key) for key in _TIMES + _COUNTS}
            merged[path] = replace(earlier, limit=_joint_limit(earlier, layer), **sums)
        else:
            parent = layer.parent and names.get(layer.parent, layer.parent)
            merged[path] = replace(layer, path=path, parent=parent)
    return list(merged.values())


def _joint_limit(a: Layer, b: Layer) -> Limit | None:
    """A share of a limit is work over time, so the joint one is a mean weighted by time."""
    if not (a.limit and b.limit and (seconds := a.own_seconds + b.own_seconds)):
        return a.limit or b.limit
    shares = {
        key: (getattr(a.limit, key) * a.own_seconds + getattr(b.limit, key) * b.own_seconds)
        / seconds
        for key in ("share", "compute_share", "memory_share")
    }
    return replace(a.limit, **shares)


def folded_names(layers: Sequence[Layer]) -> dict[str, str]:
    """Such as "layer.0–5.dense" for "layer.3.dense". Only the outermost repetition is folded."""
    # By the container's path, then the block's index, then the layer's path within the block.
    containers: defaultdict[str, dict[int, dict[str, Layer]]] = defaultdict(dict)
    for layer in layers:
        for found in _INDEX.finditer(layer.path):
            block = containers[layer.path[: found.start()]].setdefault(int(found[0]), {})
            block[layer.path[found.end() :]] = layer
    noticeable = _NOTICEABLE * sum(layer.own_seconds for layer in layers)
    names: dict[str, str] = {}
    for prefix in sorted(containers, key=len):
        for run in _runs(containers[prefix], noticeable):
            for index in run if len(run) > 1 else ():
                for rest, layer in containers[prefix][index].items():
                    names.setdefault(layer.path, f"{prefix}{run[0]}–{run[-1]}{rest}")
    return names


def _runs(blocks: dict[int, dict[str, Layer]], noticeable: float) -> Iterator[list[int]]:
    """Consecutive blocks that are built alike, and of which none stands out in time."""
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for index, block in sorted(blocks.items()):
        build = [
            (rest, each.type, each.parameters, str(each.output_shapes))
            for rest, each in block.items()
        ]
        alike[frozenset(build)].append(index)
    for indices in alike.values():
        usual = {
            rest: median_low(blocks[index][rest].own_seconds for index in indices)
            for rest in blocks[indices[0]]
        }
        run: list[int] = []
        for index in indices:
            if any(
                layer.own_seconds > max(_SLOWER * usual[rest], usual[rest] + noticeable)
                for rest, layer in blocks[index].items()
            ):
                continue
            if run and index != run[-1] + 1:
                yield run
                run = []
            run.append(index)
        yield run
