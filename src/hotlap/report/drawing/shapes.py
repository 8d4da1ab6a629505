"""What a chart is made of. Units are the page's pixels; colours are names in the palette."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from hotlap.report.text import printable

WIDTH = 960
# A generous mean, since the reader's font is unknown.
_CHARACTER = 7.0
# What a cut leaves of one part of a path or a recipe.
_CUT_PART = re.compile(r"^[\w=]{0,12}(\.(?=[^\W\d])|, ?)")

Point: TypeAlias = tuple[float, float]
Anchor: TypeAlias = Literal["start", "middle", "end"]


@dataclass(frozen=True)
class Area:
    """`tip` shows under the pointer; a click finds `layer` in the section's layer tree."""

    points: Sequence[Point]
    colour: str
    tip: str = ""
    layer: str = ""


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    colour: str = "line"
    width: float = 1


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    colour: str
    radius: float = 4
    tip: str = ""


@dataclass(frozen=True)
class Label:
    """`y` is the middle of the text's height."""

    x: float
    y: float
    text: str
    colour: str = "ink"
    anchor: Anchor = "start"
    bold: bool = False


Shape: TypeAlias = Area | Line | Dot | Label


def box(
    x: float, y: float, width: float, height: float, colour: str, tip: str = "", layer: str = ""
) -> Area:
    right, bottom = x + width, y + height
    return Area([(x, y), (right, y), (right, bottom), (x, bottom)], colour, tip, layer)


def triangle(x: float, y: float, colour: str, tip: str = "", up: bool = False) -> Area:
    reach = -5.5 if up else 5.5
    return Area([(x - 6, y - reach), (x + 6, y - reach), (x, y + reach)], colour, tip)


def text_width(text: str) -> float:
    return _CHARACTER * sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def fitted(text: str, width: float) -> str:
    """On one line. A long name loses its start, since paths and recipes differ at the end."""
    text = " ".join(printable(text).split())
    if text_width(text) <= width:
        return text
    text = text[-int(width / _CHARACTER) :]
    while text and text_width(f"…{text}") > width:
        text = text[1:]
    return f"…{_CUT_PART.sub('', text)}"
