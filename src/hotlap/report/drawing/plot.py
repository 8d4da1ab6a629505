"""Scales, axes, legends, and labels that keep out of each other's way."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hotlap.report.drawing.shapes import WIDTH, Label, Line, Point, Shape, box, fitted, text_width

LEFT, RIGHT, TOP = 72, WIDTH - 16, 30
_LINE_HEIGHT = 15


@dataclass(frozen=True)
class Scale:
    """Maps values from `low`..`high` to pixels from `start`..`end`."""

    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(v) if self.log else v for v in (self.low, self.high, value))
        return self.start + (self.end - self.start) * (at - low) / ((high - low) or 1)

    def ticks(self, most: int = 6, whole: bool = False) -> list[float]:
        if self.log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers]
        rough = max(((self.high - self.low) or 1) / most, 1 if whole else 0)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * m for m in (1, 2, 5, 10) if power * m >= rough)
        return [step * i for i in range(math.ceil(self.low / step), int(self.high // step) + 1)]


def padded(values: Iterable[float], margin: float = 0.12) -> tuple[float, float]:
    """A range around the values, for an axis that needn't start at zero."""
    found = list(values)
    low, high = min(found), max(found)
    room = margin * ((high - low) or abs(high) or 1)
    return (max(low - room, 0) if low >= 0 else low - room), high + room


def legend(items: Sequence[tuple[str, str]]) -> list[Shape]:
    """(colour, name) pairs, in the top right corner."""
    shapes: list[Shape] = []
    x = RIGHT - sum(text_width(name) + 30 for _, name in items) + 14
    for colour, name in items:
        shapes += [box(x, 5, 11, 11, colour), Label(x + 16, 11, name, "dim")]
        x += text_width(name) + 30
    return shapes


class Plot:
    """Shapes on two axes."""

    def __init__(
        self,
        x: tuple[float, float],
        y: tuple[float, float],
        height: int = 300,
        log: bool = False,
    ) -> None:
        self.height, self.bottom = height, height - 44
        self.x, self.y = Scale(*x, LEFT, RIGHT, log), Scale(*y, self.bottom, TOP, log)
        self.shapes: list[Shape] = []
        self._taken: list[tuple[float, float, float]] = []  # left, right and middle height

    def x_axis(
        self, title: str, written: Callable[[float], str], whole: bool = False, most: int = 8
    ) -> None:
        self.shapes.append(Line([(LEFT, self.bottom), (RIGHT, self.bottom)], "dim"))
        for tick in self.x.ticks(most, whole):
            x, name = self.x(tick), fitted(written(tick), (RIGHT - LEFT) / most)
            self.shapes.append(Line([(x, self.bottom), (x, self.bottom + 4)], "dim"))
            x = min(x, WIDTH - text_width(name) / 2)
            self.shapes.append(Label(x, self.bottom + 15, name, "dim", "middle"))
        self.shapes.append(Label((LEFT + RIGHT) / 2, self.bottom + 34, title, "dim", "middle"))

    def y_axis(self, title: str, written: Callable[[float], str]) -> None:
        self.shapes.append(Label(0, 11, title, "dim"))
        for tick in self.y.ticks(7):
            y = self.y(tick)
            self.shapes.append(Line([(LEFT, y), (RIGHT, y)]))
            self.shapes.append(Label(LEFT - 8, y, written(tick), "dim", "end"))

    def keep_clear(self, x: float, y: float) -> None:
        """Keep names off a mark."""
        self._taken.append((x - 6, x + 6, y))

    def keep_line_clear(self, points: Sequence[Point]) -> None:
        for (x, y), (next_x, next_y) in itertools.pairwise(points):
            steps = int(abs(next_x - x) / 12) + 1
            for share in (step / steps for step in range(steps)):
                self.keep_clear(x + share * (next_x - x), y + share * (next_y - y))

    def name_above(
        self, x: float, y: float, name: str, colour: str = "ink", bold: bool = False
    ) -> None:
        """Higher up where the place is taken."""
        left, right = x - text_width(name) / 2, x + text_width(name) / 2
        heights = [y - _LINE_HEIGHT * lines for lines in (1, 2, 3)]
        middle = next((each for each in heights if self._is_free(left, right, each)), heights[0])
        self._taken.append((left, right, middle))
        self.shapes.append(Label(x, middle, name, colour, "middle", bold))

    def name_point(
        self, x: float, y: float, name: str, colour: str = "ink", bold: bool = False
    ) -> None:
        """At the nearest free place. In a crowd the name is left to the point's tip."""
        name = fitted(name, 280)
        width = text_width(name) * (1.1 if bold else 1)
        for lines in (0, -1, 1, -2, 2, -3, 3, -4, 4):
            for side in (1, -1):
                edge, middle = x + 10 * side, y + lines * _LINE_HEIGHT
                left, right = sorted((edge, edge + side * width))
                if self._is_free(left, right, middle):
                    self._taken.append((left, right, middle))
                    if lines:
                        self.shapes.append(Line([(x, y), (edge - 2 * side, middle)], "dim", 0.6))
                    label = Label(edge, middle, name, colour, "start" if side > 0 else "end", bold)
                    self.shapes.append(label)
                    return

    def _is_free(self, left: float, right: float, middle: float) -> bool:
        inside = left >= LEFT and right <= WIDTH and TOP - 4 <= middle <= self.bottom - 7
        return inside and not any(
            left < end and start < right and abs(middle - y) < _LINE_HEIGHT - 1
            for start, end, y in self._taken
        )
