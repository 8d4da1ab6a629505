"""Charts of what a step uses: memory over time, and the roofline."""

import itertools
import math
from collections.abc import Sequence

from hotlap.report import text
from hotlap.report.document import Chart
from hotlap.report.drawing.plot import TOP, Plot
from hotlap.report.drawing.shapes import Area, Dot, Label, Line, Point, box, text_width, triangle
from hotlap.report.repeats import folded
from hotlap.results.profile import Layer, Limit, Memory, Roofline

_NAMED_LAYERS = 5


def memory_chart(memory: Memory) -> Chart:
    end = max(moment for moment, _ in [*memory.timeline, *memory.phase_starts]) or 1e-6
    peak_at, peak = max(memory.timeline, key=lambda level: level[1])
    unit, scale = text.memory_unit(peak)
    plot = Plot((0, end), (0, 1.15 * peak / scale or 1), 270)
    plot.y_axis(unit, "{:,g}".format)
    outline: list[Point] = []
    for (moment, size), (until, _) in itertools.pairwise([*memory.timeline, (end, 0)]):
        outline += [(plot.x(moment), plot.y(size / scale)), (plot.x(until), plot.y(size / scale))]
    floor = [(plot.x.end, plot.bottom), (outline[0][0], plot.bottom)]
    plot.shapes += [Area([*outline, *floor], "blue-pale"), Line(outline, "blue", 1.3)]
    for (start, phase), (stop, _) in itertools.pairwise([*memory.phase_starts, (end, "")]):
        x = plot.x(start)
        if plot.x(stop) - x > text_width(phase) + 4:
            plot.shapes.append(Line([(x, 4), (x, plot.bottom)], "dim", 0.6))
            plot.shapes.append(Label(x + 4, 11, phase, "dim"))
    x, y = plot.x(peak_at), plot.y(peak / scale) - 8
    plot.shapes.append(triangle(x, y, "ink"))
    plot.name_point(x, y, f"peak {text.memory(peak)}", bold=True)
    plot.x_axis("time in a step, under the memory profiler", text.round_duration)
    return Chart("memory", "The memory of tensors over one step", plot.height, plot.shapes)


def on_roofline(limit: Limit | None) -> bool:
    """Work without FLOPs has no place on log axes."""
    return bool(limit and limit.compute_share > 0 and limit.memory_share > 0)


def roofline_chart(roofline: Roofline, layers: Sequence[Layer], hot: frozenset[str]) -> Chart:
    """The step and its heavy layers under the machine's limits of bandwidth and arithmetic."""
    peak, bandwidth = roofline.peaks.flops_per_second, roofline.peaks.bytes_per_second
    ridge = peak / bandwidth

    def place(limit: Limit) -> Point:
        return ridge * limit.compute_share / limit.memory_share, peak * limit.compute_share

    ranked = sorted(folded(layers), key=lambda layer: -layer.own_seconds)
    placed = [
        (each, place(each.limit)) for each in ranked if each.limit and on_roofline(each.limit)
    ]
    step = place(roofline.step)
    xs, ys = zip(step, (ridge, peak), *(point for _, point in placed), strict=True)
    left, right = min(xs) / 5, max(xs) * 4
    floor = 10 ** math.floor(math.log10(min(*ys, left * bandwidth) / 1.5))
    plot = Plot((left, right), (floor, max(ys) * 2), 320, log=True)
    plot.y_axis("FLOP/s", lambda speed: text.trimmed(text.count(speed)))
    plot.x_axis("FLOPs for each byte moved", "{:,g}".format)
    roof = [(plot.x(x), plot.y(min(peak, x * bandwidth))) for x in (left, ridge, right)]
    plot.shapes += [
        Line(roof, "ink", 2),
        Line([(roof[1][0], TOP), (roof[1][0], plot.bottom)]),
        Label(
            roof[1][0] - 8, TOP - 8, f"bound by memory: {text.count(bandwidth)}B/s", "dim", "end"
        ),
        Label(roof[1][0] + 8, TOP - 8, f"bound by compute: {text.count(peak)}FLOP/s", "dim"),
    ]
    plot.keep_line_clear(roof)
    marks = [(each, plot.x(x), plot.y(y), y) for each, (x, y) in placed]
    for layer, x, y, speed in reversed(marks):
        tip = f"{text.layer_name(layer.path)} ({layer.type}): {text.count(speed)}FLOP/s"
        is_hot = layer.path in hot
        plot.shapes.append(triangle(x, y, "red", tip) if is_hot else Dot(x, y, "blue", 4, tip))
        plot.keep_clear(x, y)
    x, y = plot.x(step[0]), plot.y(step[1])
    plot.shapes.append(box(x - 6, y - 6, 12, 12, "ink", f"the step: {text.count(step[1])}FLOP/s"))
    plot.keep_clear(x, y)
    plot.name_point(x, y, "the whole step", bold=True)
    for layer, x, y, _ in marks[:_NAMED_LAYERS]:
        plot.name_point(x, y, text.layer_name(layer.path), "red" if layer.path in hot else "ink")
    title = "Roofline: the step and its heaviest layers, under this machine's limits"
    return Chart("roofline", title, plot.height, plot.shapes)
