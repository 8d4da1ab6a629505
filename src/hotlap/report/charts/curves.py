"""Charts of one figure against another: sweeps, accuracy against speed, and learning curves."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from hotlap.report import text
from hotlap.report.document import Chart
from hotlap.report.drawing.plot import Plot, padded
from hotlap.report.drawing.shapes import Dot, Line, Point, box, triangle
from hotlap.results.schema import Variant
from hotlap.results.training import Epoch

_CURVE_COLOURS = ("dim", "blue", "amber", "ink")
_MOST_DOTS = 60


def _plain(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _written(metric: str) -> Callable[[float], str]:
    return (lambda value: f"{100 * value:.4g}%") if metric == "accuracy" else _plain


def sweep_chart(rows: Sequence[Variant], knob: str, sweet_spot: object) -> Chart:
    """Throughput against the knob's values, each point with its peak memory."""
    measured = [(row, row.samples_per_second) for row in rows if row.samples_per_second]
    fastest = max((speed for _, speed in measured), default=1)
    plot = Plot((-0.5, len(measured) - 0.5), (0, 1.2 * fastest))
    values = {index: str(row.recipe[knob]) for index, (row, _) in enumerate(measured)}
    plot.y_axis("samples a second", _plain)
    plot.x_axis(knob, lambda index: values[round(index)], whole=True, most=max(len(values), 1))
    points = [(plot.x(index), plot.y(speed)) for index, (_, speed) in enumerate(measured)]
    plot.shapes.append(Line(points, "blue-fill", 2))
    for (row, speed), (x, y) in zip(measured, points, strict=True):
        sweet = row.recipe[knob] == sweet_spot
        words = [text.memory(row.peak_bytes), "sweet spot" if sweet else ""]
        plot.shapes.append(Dot(x, y, "blue", 7 if sweet else 4, f"{row.name}: {speed:,.0f}/s"))
        plot.name_above(x, y, ", ".join(filter(None, words)), bold=sweet)
    title = f"Throughput against {knob}, with peak memory"
    return Chart(f"sweep-{knob}", title, plot.height, plot.shapes)


def accuracy_chart(rows: Sequence[tuple[str, float, float, float]], metric: str) -> Chart:
    """Rows are (name, speed-up, metric, its error), the baseline first."""
    ends = [value + side * error for _, _, value, error in rows for side in (-1, 1)]
    ends = [end for end in ends if math.isfinite(end)] or [0]
    plot = Plot(padded((row[1] for row in rows), 0.25), padded(ends))
    plot.y_axis(f"held-out {metric}", _written(metric))
    plot.x_axis("speed-up over the baseline", "{:.4g}×".format)
    for index, (name, speed, value, error) in enumerate(rows):
        x, y, tip = plot.x(speed), plot.y(value), f"{name}: {text.metric(metric, value)}"
        if error:
            reach = [(x, plot.y(value - error)), (x, plot.y(value + error))]
            plot.shapes.append(Line(reach, "blue-fill" if index else "grey-fill", 2))
        plot.shapes.append(Dot(x, y, "blue", 5, tip) if index else box(x - 5, y - 5, 10, 10, "dim"))
        plot.keep_clear(x, y)
    for name, speed, value, _ in rows:
        plot.name_point(plot.x(speed), plot.y(value), name)
    title = f"{metric.capitalize()} against speed"
    return Chart("accuracy-speed", title, plot.height, plot.shapes)


def metric_curve(epochs: Sequence[Epoch]) -> list[Point]:
    """(seconds of training so far, metric) after each epoch that was scored."""
    ends = zip(itertools.accumulate(epoch.seconds for epoch in epochs), epochs, strict=True)
    return [(end, epoch.metric) for end, epoch in ends if epoch.metric is not None]


def loss_curve(epochs: Sequence[Epoch]) -> list[Point]:
    ends = itertools.accumulate(epoch.seconds for epoch in epochs)
    return [(end, epoch.loss) for end, epoch in zip(ends, epochs, strict=True)]


def curve_chart(
    curves: Mapping[str, Sequence[Point]], metric: str, target: float | None = None
) -> Chart:
    """Each curve is (seconds of training, value) after each epoch, and is named at its end."""
    curves = {name: [p for p in curve if math.isfinite(p[1])] for name, curve in curves.items()}
    points = [point for curve in curves.values() for point in curve]
    values = [value for _, value in points] + ([] if target is None else [target])
    longest = max((seconds for seconds, _ in points), default=0) or 1
    plot = Plot((0, longest * (1.25 if len(curves) > 1 else 1.08)), padded(values or [0]), 270)
    plot.y_axis(metric, _written(metric))
    plot.x_axis("training time", text.round_duration)
    if target is not None:
        y = plot.y(target)
        plot.shapes.append(Line([(plot.x.start, y), (plot.x.end, y)], "amber", 1.5))
        plot.name_point(plot.x.start, y - 9, "target", "amber")
    ends = []
    for index, (name, curve) in enumerate(curves.items()):
        colour = _CURVE_COLOURS[index % len(_CURVE_COLOURS)] if len(curves) > 1 else "blue"
        placed = [(plot.x(seconds), plot.y(value)) for seconds, value in curve]
        plot.shapes.append(Line(placed, colour, 2))
        plot.keep_line_clear(placed[:-1])
        for (x, y), (seconds, value) in zip(placed, curve, strict=True):
            tip = f"{name}: {text.metric(metric, value)} after {text.duration(seconds)}"
            if len(curve) <= _MOST_DOTS:
                mark = (
                    triangle(x, y, colour, tip, up=True) if index % 2 else Dot(x, y, colour, 4, tip)
                )
                plot.shapes.append(mark)
                plot.keep_clear(x, y)
        if placed:
            words = name if len(curves) > 1 else text.metric(metric, curve[-1][1])
            ends.append((*placed[-1], words, colour))
    for end in ends:
        plot.name_point(*end)
    title = f"{metric.capitalize()} against training time"
    return Chart(f"{metric}-time", title, plot.height, plot.shapes)
