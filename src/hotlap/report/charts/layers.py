"""Charts of a profile's layers: the calls in order, and the flame view."""

import math
from collections.abc import Sequence

from hotlap.report import text
from hotlap.report.document import Chart
from hotlap.report.drawing.plot import LEFT, Plot, legend
from hotlap.report.drawing.shapes import WIDTH, Label, Shape, box, fitted, text_width, triangle
from hotlap.report.repeats import hot_spots
from hotlap.results.profile import CallRow, Layer

_MOST_BARS = 430
_KEY_COLUMNS, _KEY_WIDTH, _KEY_ROW = 2, 444, 18
_FLAME_ROW, _FLAME_DEPTH = 24, 16
_NARROWEST_FLAME = 1.5


def call_order_chart(calls: Sequence[CallRow], layers: Sequence[Layer] = ()) -> Chart:
    """A bar for each call of a step: forward, with backward stacked on it."""

    def seconds(index: int) -> float:
        return calls[index].seconds

    spots = hot_spots(calls, layers)
    hot = {index for spot in spots for index in spot.indices}
    # With more calls than there is room for, a bar shows the longest of its neighbours.
    group = max(1, math.ceil(len(calls) / _MOST_BARS))
    shown = [
        max(range(start, min(start + group, len(calls))), key=lambda i: (i in hot, seconds(i)))
        for start in range(0, len(calls), group)
    ]
    highest = max(map(seconds, shown), default=0) or 1e-6
    plot = Plot((0.5, max(len(shown), 1) * group + 0.5), (0, 1.25 * highest))
    plot.y_axis("time of a call", text.round_duration)
    width = min(0.8 * (plot.x(group) - plot.x(0)), 60)
    marks = {}
    for slot, index in enumerate(shown):
        call, x = calls[index], plot.x(slot * group + (group + 1) / 2)
        middle, top = plot.y(call.forward_seconds), plot.y(seconds(index))
        name, colour = text.layer_name(call.path), "red" if index in hot else "blue"
        tip = f"{index + 1}. {name} ({call.type}): {text.duration(seconds(index))}"
        plot.shapes.append(box(x - width / 2, middle, width, plot.bottom - middle, colour, tip))
        if call.backward_seconds:
            plot.shapes.append(box(x - width / 2, top, width, middle - top, f"{colour}-fill", tip))
        if index in hot:
            plot.shapes.append(triangle(x, top - 9, "red", tip))
            plot.keep_clear(x, top - 9)
            marks[slot] = x, top - 9
    # Hot calls are often neighbours, so each spot's first bar gets a number, and a key names it.
    for place, spot in enumerate(spots):
        number, name = str(spot.indices[0] + 1), text.layer_name(spot.name)
        name += f" ({len(spot.calls)} calls)" if len(spot.calls) > 1 else ""
        plot.name_above(*marks[spot.indices[0] // group], number, "red", bold=True)
        row, column = divmod(place, _KEY_COLUMNS)
        left, middle = LEFT + column * _KEY_WIDTH, plot.height + 12 + row * _KEY_ROW
        plot.shapes.append(Label(left + 30, middle, number, "red", "end", bold=True))
        plot.shapes.append(Label(left + 38, middle, fitted(name, _KEY_WIDTH - 50)))
    height = plot.height + (_KEY_ROW * math.ceil(len(spots) / _KEY_COLUMNS) + 4 if hot else 0)
    grouped = f" (each bar is the longest of {group})" if group > 1 else ""
    plot.x_axis(f"calls, in the order of a step{grouped}", "{:,.0f}".format, whole=True)
    keys = [("blue", "forward")]
    keys += [("blue-fill", "backward, above it")] if any(c.backward_seconds for c in calls) else []
    plot.shapes += legend([*keys, *([("red", "▼ hot spot")] if hot else [])])
    return Chart("call-order", "The time of each call, in call order", height, plot.shapes)


def flame_chart(layers: Sequence[Layer], hot: frozenset[str]) -> Chart:
    """Each layer under its parent, as wide as its time. Parents come first in `layers`."""

    whole = sum(layer.seconds for layer in layers if layer.parent is None) or 1
    # Where each parent's next child starts, and on which row.
    cursors: dict[str | None, tuple[float, int]] = {None: (0, 0)}
    shapes: list[Shape] = []
    rows = 1
    for layer in layers:
        x, depth = cursors[layer.parent]
        width = min(WIDTH * max(layer.seconds, 0) / whole, WIDTH - x)
        cursors[layer.parent], cursors[layer.path] = (x + width, depth), (x, depth + 1)
        if width < _NARROWEST_FLAME or depth >= _FLAME_DEPTH:
            continue
        rows, y, is_hot = max(rows, depth + 1), depth * _FLAME_ROW, layer.path in hot
        colour = "red-fill" if is_hot else "blue-pale" if depth % 2 else "blue-fill"
        name, time = text.layer_name(layer.path), text.duration(layer.seconds)
        tip = f"{name} ({layer.type}): {time}" + (", a hot spot" if is_hot else "")
        shapes.append(box(x, y, width - 1, _FLAME_ROW - 1.5, colour, tip, name))
        last = fitted(text.short_layer_name(layer.path, layer.parent), WIDTH)
        mark = "▼" if is_hot else ""
        whole_name = fitted(name, WIDTH)
        for choice in (f"{whole_name} · {time}", whole_name, last, ""):
            if (words := f"{mark} {choice}".strip()) and text_width(words) + 5 < width:
                shapes.append(Label(x + width / 2, y + 11, words, anchor="middle"))
                break
    title = "Flame view: each layer under its parent, as wide as its time"
    return Chart("flame", title, rows * _FLAME_ROW, shapes)
