"""What a report says, apart from how it looks. All text here is plain, never markup."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from hotlap.report.drawing.shapes import Shape


@dataclass(frozen=True)
class Cell:
    text: str
    tone: str = ""  # "good", "bad", "dim" or none
    bar: float | None = None  # a share to draw behind the text
    full: str = ""  # what the text is short for


@dataclass(frozen=True)
class Table:
    """`align` has an "l" or an "r" for each column.

    With `depths` the rows are a tree: each row's children follow it, one deeper.
    """

    headers: Sequence[str]
    align: str
    rows: Sequence[Sequence[Cell | str]]
    depths: Sequence[int] | None = None

    def cells(self) -> list[list[Cell]]:
        return [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        def has_text(cell: Cell | str) -> bool:
            return bool(cell.text if isinstance(cell, Cell) else cell)

        kept = [i for i in range(len(self.headers)) if any(has_text(row[i]) for row in self.rows)]
        return self.with_columns(kept)

    def with_columns(self, kept: Sequence[int]) -> "Table":
        rows = [[row[i] for i in kept] for row in self.rows]
        align = "".join(self.align[i] for i in kept)
        return Table([self.headers[i] for i in kept], align, rows, self.depths)


@dataclass(frozen=True)
class Facts:
    """Labelled lines."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Listing:
    code: str


@dataclass(frozen=True)
class Chart:
    """A picture in the page, which is also saved as a PNG of this `name`."""

    name: str
    title: str
    height: int
    shapes: Sequence[Shape]


Block: TypeAlias = str | Table | Facts | Listing | Chart


@dataclass(frozen=True)
class Section:
    """The Markdown summary shows what the terminal does."""

    title: str
    blocks: Sequence[Block]
    only: Literal["terminal", "html"] | None = None
    # The terminal puts its answer last, and so this too.
    is_beside_answer: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    answer: str
    notes: Sequence[str]
    sections: Sequence[Section] = field(default_factory=list)
    # (label, value) pairs that the page shows large, under the answer.
    figures: Sequence[tuple[str, str]] = ()
    # What the answer rests on, in ordinary type.
    explanation: str = ""
