"""Shapes as SVG, coloured by the page's variables so that they follow its theme."""

from collections.abc import Sequence

from markupsafe import Markup, escape

from hotlap.report.document import Chart
from hotlap.report.drawing.shapes import WIDTH, Area, Dot, Label, Line, Point, Shape


def to_svg(chart: Chart) -> Markup:
    frame = f'viewBox="0 0 {WIDTH} {chart.height}" role="img" aria-label="{escape(chart.title)}"'
    return Markup(f"<svg {frame}>{''.join(map(_element, chart.shapes))}</svg>")


def _element(shape: Shape) -> str:
    paint = f'"var(--{shape.colour})"'
    match shape:
        case Line():
            stroke = f'stroke={paint} stroke-width="{shape.width}"'
            return f'<polyline points="{_points(shape.points)}" fill="none" {stroke}/>'
        case Area():
            link = f' data-layer="{escape(shape.layer)}"' if shape.layer else ""
            points = _points(shape.points)
            return f'<polygon points="{points}" fill={paint}{link}>{_tip(shape.tip)}</polygon>'
        case Dot():
            place = f'cx="{shape.x:.1f}" cy="{shape.y:.1f}" r="{shape.radius:.1f}"'
            return f"<circle {place} fill={paint}>{_tip(shape.tip)}</circle>"
        case Label():
            place = f'x="{shape.x:.1f}" y="{shape.y + 4.3:.1f}" text-anchor="{shape.anchor}"'
            weight = ' font-weight="600"' if shape.bold else ""
            return f"<text {place} fill={paint}{weight}>{escape(shape.text)}</text>"


def _points(points: Sequence[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _tip(tip: str) -> str:
    return f"<title>{escape(tip)}</title>" if tip else ""
