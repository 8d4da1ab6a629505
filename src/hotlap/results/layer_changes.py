"""Which layers differ between two profiles, and which of those differences are the causes."""

import math
from collections import Counter
from statistics import median
from typing import Literal, TypeAlias

from msgspec import Struct

from hotlap.results.profile import Layer
from hotlap.results.schema import Profile

# Without a change of any count, a layer is named only if its own time moved by all of these:
_LEAST_RATIO = 1.5  # this factor, against the typical layer
_LEAST_SHARE = 0.02  # this much of the step
_STANDARD_ERRORS = 4
# Layers below this share of the step are mostly the timer's own noise, so they don't set the drift.
_TIMEABLE = 0.002

Change: TypeAlias = Literal["added", "removed", "type", "calls", "flops", "parameters", "time"]


class Work(Struct, kw_only=True):
    """A layer in one run: per step, with its children."""

    type: str
    calls: int | float
    flops: int
    parameters: int
    saved_bytes: int
    seconds: float
    share: float


class LayerChange(Struct, kw_only=True):
    """`change` is None for a layer that is the same, or differs only through its kin."""

    path: str
    before: Work | None
    after: Work | None
    change: Change | None = None
    # Its own time after over before, divided by that ratio for the typical layer.
    relative_time: float | None = None

    @property
    def shares(self) -> tuple[float, float]:
        return self.before.share if self.before else 0.0, self.after.share if self.after else 0.0

    @property
    def share_change(self) -> float:
        return self.shares[1] - self.shares[0]


class _Run:
    def __init__(self, profile: Profile) -> None:
        self.layers = {layer.path: layer for layer in profile.layers}
        self.step, self.seconds = profile.step, profile.attributed_seconds
        self.own_parameters: Counter[str | None] = Counter()
        for layer in profile.layers:
            self.own_parameters[layer.path] += layer.parameters
            self.own_parameters[layer.parent] -= layer.parameters

    def work(self, path: str) -> Work | None:
        if (layer := self.layers.get(path)) is None:
            return None
        seconds = layer.seconds
        return Work(
            type=layer.type,
            calls=layer.calls,
            flops=layer.forward_flops + layer.backward_flops,
            parameters=layer.parameters,
            saved_bytes=layer.saved_bytes,
            seconds=seconds,
            share=seconds / self.seconds,
        )

    def error(self, layer: Layer) -> float:
        spread = layer.own_forward_spread + layer.own_backward_spread
        return spread / math.sqrt(self.step.count)


def layer_changes(before: Profile, after: Profile) -> list[LayerChange]:
    """Every layer of either run: the causes first, by how much work they changed."""
    old, new = _Run(before), _Run(after)
    counted = {path: _counted_change(path, old, new) for path in new.layers | old.layers}
    drift = _drift(old, new, [path for path, change in counted.items() if change is None])
    rows = []
    for path, change in counted.items():
        row = LayerChange(path=path, before=old.work(path), after=new.work(path))
        a, b = old.layers.get(path), new.layers.get(path)
        if a and b and drift and a.own_seconds > 0 and b.own_seconds > 0:
            row.relative_time = b.own_seconds / a.own_seconds / drift
            if change is None and _time_moved(a, b, old, new, drift):
                change = "time"
        parent = (new.layers.get(path) or old.layers[path]).parent
        if parent is None or not _follows(path, parent, counted, old, new):
            row.change = change
        rows.append(row)
    flops = max(each.totals.forward_flops + each.totals.backward_flops for each in (before, after))
    return sorted(rows, key=lambda row: _rank(row, flops, new.step.samples / old.step.samples))


def _counted_change(path: str, old: _Run, new: _Run) -> Change | None:
    a, b = old.layers.get(path), new.layers.get(path)
    if a is None or b is None:
        return "added" if b else "removed"
    if a.type != b.type:
        return "type"
    if not _close(a.calls, b.calls):
        return "calls"
    # Another batch size changes most layers' FLOPs, and none of their work for a sample.
    per_sample = (a.own_flops / old.step.samples, b.own_flops / new.step.samples)
    if not _close(a.own_flops, b.own_flops) and not _close(*per_sample):
        return "flops"
    return "parameters" if old.own_parameters[path] != new.own_parameters[path] else None


def _follows(
    path: str, parent: str, counted: dict[str, Change | None], old: _Run, new: _Run
) -> bool:
    """Whether a layer only came, went or was called more often along with its parent."""
    if counted[path] in ("added", "removed"):
        replaced = counted[parent] == "type" and parent != ""  # a renamed model explains nothing
        return replaced or counted[parent] == counted[path]
    if counted[path] == counted[parent] == "calls":
        a, b = old.layers, new.layers
        return _close(a[path].calls * b[parent].calls, b[path].calls * a[parent].calls)
    return False


def _drift(old: _Run, new: _Run, unchanged: list[str]) -> float | None:
    """How much longer the typical unchanged layer took; None with too few to tell."""
    pairs = [(old.layers[path].own_seconds, new.layers[path].own_seconds) for path in unchanged]
    least = min(_TIMEABLE, 0.5 / max(len(pairs), 1))
    ratios = [b / a for a, b in pairs if a > least * old.seconds and b > 0]
    return median(ratios) if len(ratios) > 2 else None


def _time_moved(a: Layer, b: Layer, old: _Run, new: _Run, drift: float) -> bool:
    shorter, longer = sorted((a.own_seconds, b.own_seconds / drift))
    noise = math.hypot(old.error(a), new.error(b) / drift)
    least = max(_LEAST_SHARE * old.seconds, _STANDARD_ERRORS * noise)
    return longer > _LEAST_RATIO * shorter and longer - shorter > least


def _rank(row: LayerChange, all_flops: int, batch_ratio: float) -> tuple[bool, bool, float]:
    before, after = (work.flops if work else 0 for work in (row.before, row.after))
    work = abs(after / batch_ratio - before) / all_flops if all_flops and row.change else 0
    return row.change is None, row.change == "time", -max(work, abs(row.share_change))


def _close(a: float, b: float) -> bool:
    """Counts are means over steps, and a last, short batch moves them a little."""
    return math.isclose(a, b, rel_tol=0.01)
