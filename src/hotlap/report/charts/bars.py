"""Charts with a named row for each thing: speed-ups, phases, waste, and changes of share."""

from collections.abc import Sequence
from typing import NamedTuple

from hotlap.report import text
from hotlap.report.document import Chart
from hotlap.report.drawing.plot import RIGHT, Scale, legend
from hotlap.report.drawing.shapes import Dot, Label, Line, Shape, box, fitted, text_width, triangle
from hotlap.results.profile import PHASES, Phases
from hotlap.results.schema import Variant
from hotlap.stats.speedup import BAND

_ROW, _CAPTIONED_ROW = 28, 42
_VISIBLE = 0.001  # of a bar
_WIDEST_NAME = 320
_VERDICT_COLOURS = {"faster": "blue", "slower": "red", "rejected": "red", "failed": "red"}
_FILLS = ("amber-fill", "amber-pale", "blue-fill", "blue-pale", "violet-fill", "grey-fill")
_PHASE_COLOURS = dict(zip(PHASES, _FILLS, strict=True))
_RATIO_TICKS = (2, 0.5, 5, 0.2, 10, 0.1, 20, 0.05, 50, 3, 0.3, 1.5, 0.7, 1.2, 0.8, 1.1, 0.9)


class Share(NamedTuple):
    """A part of a job's time. `saved` is what the `fix` would save, also as a share of the job."""

    name: str
    about: str
    share: float
    saved: float = 0.0
    fix: str = ""


def _names(names: Sequence[str], top: float) -> tuple[list[Shape], float, list[float]]:
    """The column of names, where the chart may start beside it, and the middle of each row."""
    shown = [fitted(name, _WIDEST_NAME) for name in names]
    edge = max(map(text_width, shown), default=0)
    middles = [top + _ROW * (index + 0.5) for index in range(len(names))]
    labels: list[Shape] = [
        Label(edge, y, name, anchor="end") for name, y in zip(shown, middles, strict=True)
    ]
    return labels, edge + 14, middles


def speedup_chart(rows: Sequence[Variant], fail_above: float | None = None) -> Chart:
    """Each speed-up as a mark on its interval, on a log scale so that 2× and ½× look alike."""
    top, bottom = 22, 22 + _ROW * len(rows)
    shapes, left, middles = _names([row.name for row in rows], top)
    speedups = [row.speedup for row in rows if row.speedup]
    gate = [] if fail_above is None else [1 / (1 + fail_above)]
    low = min([0.9, *gate, *(s.low for s in speedups)]) / 1.05
    x = Scale(low, max([1.1, *(s.high for s in speedups)]) * 1.05, left, RIGHT - 220, log=True)
    shapes.append(box(x(1 - BAND), top, x(1 + BAND) - x(1 - BAND), bottom - top, "panel"))
    ticks: list[float] = []
    for tick in (1, *_RATIO_TICKS):
        if x.low <= tick <= x.high and all(abs(x(tick) - x(other)) > 44 for other in ticks):
            ticks.append(tick)
            shapes.append(Line([(x(tick), top), (x(tick), bottom)], "dim" if tick == 1 else "line"))
            shapes.append(Label(x(tick), bottom + 12, f"{tick:g}×", "dim", "middle"))
    shapes.append(Label(x(1) + 8, 11, "faster →", "dim"))
    for ratio in gate:
        shapes.append(Line([(x(ratio), top - 4), (x(ratio), bottom)], "red", 1.5))
        shapes.append(Label(x(ratio), 11, "gate", "red", "end"))
    for row, y in zip(rows, middles, strict=True):
        colour = _VERDICT_COLOURS.get(row.verdict, "dim")
        shapes.append(Label(RIGHT - 66, y, row.verdict, colour, bold=colour != "dim"))
        if speedup := row.speedup:
            start, at, end = x(speedup.low), x(speedup.value), x(speedup.high)
            tip = f"{row.name}: {text.ratio(speedup)}"
            shapes += [Line([(edge, y - 4), (edge, y + 4)], colour, 2) for edge in (start, end)]
            shapes += [
                Line([(start, y), (end, y)], colour, 2),
                triangle(at, y, colour, tip, up=row.verdict == "faster")
                if row.verdict in ("faster", "slower")
                else Dot(at, y, colour, 4, tip),
                Label(RIGHT - 78, y, text.ratio(speedup), anchor="end"),
            ]
    return Chart("speedups", "Speed-up over the baseline, with 95% intervals", bottom + 24, shapes)


def phase_chart(rows: Sequence[tuple[str, Phases]], shares: bool = False) -> Chart:
    """A stacked bar for each row. With `shares` they are equally long, so drift doesn't show."""
    shapes, left, middles = _names([name for name, _ in rows], 26)
    present = [p for p in PHASES if any(getattr(r, p) > _VISIBLE * r.total for _, r in rows)]
    shapes += legend([(_PHASE_COLOURS[phase], phase) for phase in present])
    longest = max((phases.total for _, phases in rows), default=0)
    for (name, phases), y in zip(rows, middles, strict=True):
        x = left
        for phase in present:
            if not (seconds := getattr(phases, phase)):
                continue
            width = (RIGHT - 56 - left) * seconds / (phases.total if shares else longest)
            share = f"{seconds / phases.total:.0%}"
            figure = share if shares else text.duration(seconds)
            tip = f"{name}: {phase} takes {text.duration(seconds)}, {share}"
            shapes.append(box(x, y - 11, max(width - 1.5, 0.5), 22, _PHASE_COLOURS[phase], tip))
            for words in (f"{phase} {figure}", phase):
                if text_width(words) + 6 < width:
                    shapes.append(Label(x + width / 2 - 1, y, words, anchor="middle"))
                    break
            x += width
        shapes.append(Label(x + 6, y, text.duration(phases.total), bold=True))
    title = "Each phase's share of a step" if shares else "The time of a step, by phase"
    return Chart("phases", title, 30 + _ROW * len(rows), shapes)


def waste_chart(rows: Sequence[Share], title: str) -> Chart:
    """Each as a bar within one that is the whole job, under a line that says what it is."""
    shapes = legend([("amber", "predicted saving"), ("amber-fill", "the rest of that work")])
    x = Scale(0, 1, 0, RIGHT - 470)
    for index, row in enumerate(rows):
        y = 24 + _CAPTIONED_ROW * index
        if row.saved:
            saving = f"{text.spaced(row.fix) or 'a fix'} could save {row.saved:.0%}"
            left = x(1) + 56
            shapes.append(Label(left, y + 25, fitted(saving, RIGHT - left), bold=index == 0))
        shapes += [
            Label(0, y + 8, fitted(row.about, RIGHT)),
            box(0, y + 18, x(1), 14, "panel"),
            box(0, y + 18, x(row.share), 14, "amber-fill" if row.saved else "grey-fill", row.name),
            box(0, y + 18, x(row.saved), 14, "amber", row.name),
            Label(x(1) + 40, y + 25, f"{row.share:.0%}", anchor="end"),
        ]
    return Chart("waste", title, 24 + _CAPTIONED_ROW * len(rows), shapes)


def share_change_chart(rows: Sequence[tuple[str, float, float]]) -> Chart:
    """(name, share before, share after): a thin bar for before, above a thick one for after."""
    shapes, left, middles = _names([name for name, _, _ in rows], 26)
    x = Scale(0, max(max(row[1:]) for row in rows), left, RIGHT - 140)
    shapes += legend([("grey-fill", "A (above)"), ("blue", "B (below)")])
    for (_, before, after), y in zip(rows, middles, strict=True):
        grew = after > before
        figure = f"{before:.1%} → {after:.1%} {'▲' if grew else '▼'}"
        shapes += [
            box(left, y - 10, x(before) - left, 7, "grey-fill"),
            box(left, y - 2, x(after) - left, 11, "blue"),
            Label(x(max(before, after)) + 8, y, figure, "red" if grew else "ink"),
        ]
    return Chart("shares", "Each changed layer's share of a step", 30 + _ROW * len(rows), shapes)
