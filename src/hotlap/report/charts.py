"""The geometry of the charts. Templates turn it into SVG, so text is escaped in one place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hotlap.report import text
from hotlap.report.document import Chart
from hotlap.results.profile import CallRow, Memory
from hotlap.results.schema import Variant
from hotlap.stats.speedup import BAND


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(v) if self.log else v for v in (self.low, self.high, value))
        return round(self.start + (self.end - self.start) * (at - low) / ((high - low) or 1), 1)

    def ticks(self, most: int = 6) -> list[float]:
        """Round values from zero, for a linear scale."""
        rough = (self.high or 1) / most
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * m for m in (1, 2, 5, 10) if power * m >= rough)
        return [step * i for i in range(int(self.high / step) + 1)]


def speedup_chart(rows: Sequence[Variant]) -> Chart:
    """Each speed-up as a dot on its interval, on a log scale so that 2× and ½× look alike."""
    speedups = [row.speedup for row in rows if row.speedup]
    low = min([0.9, *(s.low for s in speedups)]) / 1.05
    high = max([1.1, *(s.high for s in speedups)]) * 1.05
    x = Scale(low, high, 330, 800, log=True)
    ticks = [1.0]
    for tick in (2, 0.5, 5, 0.2, 10, 0.1, 20, 0.05, 50, 3, 1.5, 0.7, 1.2, 0.8, 1.1, 0.9):
        if low <= tick <= high and all(abs(x(tick) - x(other)) > 40 for other in ticks):
            ticks.append(tick)
    marks = [
        {
            "y": 22 + 26 * index,
            "name": row.name,
            "verdict": row.verdict,
            "figure": text.ratio(row.speedup) or row.verdict,
            "x": row.speedup
            and [x(v) for v in (row.speedup.low, row.speedup.value, row.speedup.high)],
        }
        for index, row in enumerate(rows)
    ]
    drawing = {
        "bottom": 26 * len(rows) + 14,
        "band": (x(1 - BAND), x(1 + BAND)),
        "ticks": [(x(tick), f"{tick:g}×") for tick in ticks],
        "marks": marks,
    }
    return Chart("speedups.svg", drawing)


def sweep_chart(rows: Sequence[Variant], knob: str, sweet_spot: object) -> Chart:
    """Throughput against peak memory, one point for each value."""
    points = [
        (row.recipe[knob], row.peak_bytes / 2**20, row.samples_per_second)
        for row in rows
        if row.peak_bytes and row.samples_per_second
    ]
    x = Scale(0, 1.1 * max(point[1] for point in points), 80, 920)
    y = Scale(0, 1.15 * max(point[2] for point in points), 260, 10)
    drawing = {
        "x_ticks": [(x(tick), f"{tick:,.0f}") for tick in x.ticks()],
        "y_ticks": [(y(tick), f"{tick:,g}") for tick in y.ticks(5)],
        "points": [(x(mib), y(speed), value, value == sweet_spot) for value, mib, speed in points],
    }
    return Chart("sweep.svg", drawing)


def call_order_chart(calls: Sequence[CallRow]) -> Chart:
    """A bar for each call of a step: forward, with backward stacked on it."""
    highest = max((call.forward_seconds + call.backward_seconds for call in calls), default=1e-6)
    x, y = Scale(0, max(len(calls), 1), 80, 950), Scale(0, 1.05 * highest, 220, 10)
    bars = [
        (
            x(index),
            y(call.forward_seconds),
            y(call.forward_seconds + call.backward_seconds),
            call.hot,
            f"{index + 1}. {text.layer_name(call.path)} ({call.type})",
        )
        for index, call in enumerate(calls)
    ]
    drawing = {
        "bars": bars,
        "width": max(0.3, 0.8 * 870 / max(len(calls), 1)),
        "y_ticks": [(y(tick), text.duration(tick)) for tick in y.ticks(5)],
        "has_backward": any(call.backward_seconds for call in calls),
    }
    return Chart("call_order.svg", drawing)


def memory_chart(memory: Memory) -> Chart:
    end = max(memory.timeline[-1][0], memory.phase_starts[-1][0])
    x, y = Scale(0, end, 80, 950), Scale(0, 1.1 * memory.peak / 2**20 or 1, 220, 10)
    ends = [moment for moment, _ in memory.phase_starts[1:]]
    drawing = {
        "levels": [(x(moment), y(size / 2**20)) for moment, size in memory.timeline],
        "y_ticks": [(y(tick), f"{tick:,g} MiB") for tick in y.ticks(5)],
        "phases": [
            (x(start), phase)
            for (start, phase), stop in zip(memory.phase_starts, [*ends, end], strict=True)
            if x(stop) - x(start) > 7 * len(phase)
        ],
    }
    return Chart("memory.svg", drawing)
