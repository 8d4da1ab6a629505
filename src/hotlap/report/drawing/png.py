"""Shapes as a PNG, in the light theme."""

import io
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from hotlap.report.document import Chart
from hotlap.report.drawing.palette import COLOURS
from hotlap.report.drawing.shapes import WIDTH, Area, Dot, Label, Line, Point, Shape, fitted

# Pillow draws hard edges, so the picture is drawn at twice its final size and reduced.
_SCALE = 3
_MARGIN, _HEADER, _FOOTER = 16, 40, 32
_ANCHORS = {"start": "lm", "middle": "mm", "end": "rm"}


def to_png(chart: Chart, source: str) -> bytes:
    """`source` goes under the chart, which then still says what was run when pasted elsewhere."""
    size = (WIDTH + 2 * _MARGIN, _HEADER + chart.height + _FOOTER)
    image = Image.new("RGB", (size[0] * _SCALE, size[1] * _SCALE), COLOURS["paper"][0])
    canvas = ImageDraw.Draw(image)
    title = Label(0, -_HEADER / 2, fitted(chart.title, WIDTH), bold=True)
    footer = Label(0, chart.height + _FOOTER / 2, fitted(source, WIDTH), "dim")
    for shape in (title, *chart.shapes, footer):
        _paint(canvas, shape)
    buffer = io.BytesIO()
    image.reduce(2).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _paint(canvas: ImageDraw.ImageDraw, shape: Shape) -> None:
    colour = COLOURS[shape.colour][0]
    match shape:
        case Line():
            canvas.line(list(map(_at, shape.points)), colour, round(shape.width * _SCALE), "curve")
        case Area():
            canvas.polygon(list(map(_at, shape.points)), colour)
        case Dot():
            x, y, radius = shape.x, shape.y, shape.radius
            canvas.ellipse([_at((x - radius, y - radius)), _at((x + radius, y + radius))], colour)
        case Label():
            place = _at((shape.x, shape.y))
            canvas.text(place, shape.text, colour, _font(shape.bold), _ANCHORS[shape.anchor])


def _at(point: Point) -> Point:
    return (point[0] + _MARGIN) * _SCALE, (point[1] + _HEADER) * _SCALE


@cache
def _font(bold: bool) -> ImageFont.FreeTypeFont:
    """Shipped with hotlap, as Pillow's own lacks µ and ×, and a server may have none."""
    path = Path(__file__).parent / "fonts" / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf")
    return ImageFont.FreeTypeFont(path, round(11.7 * _SCALE), layout_engine=ImageFont.Layout.BASIC)
