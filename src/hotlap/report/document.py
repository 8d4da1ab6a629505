"""What a report says, apart from how it looks. All text here is plain, never markup."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Cell:
    text: str
    tone: str = ""  # "good", "bad", "dim" or none
    bar: float | None = None  # a share to draw behind the text


@dataclass(frozen=True)
class Table:
    """`align` has an "l" or an "r" for each column."""

    headers: Sequence[str]
    align: str
    rows: Sequence[Sequence[Cell | str]]

    def cells(self) -> list[list[Cell]]:
        return [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        cells = self.cells()
        kept = [i for i in range(len(self.headers)) if any(row[i].text for row in cells)]
        return self.with_columns(kept)

    def with_columns(self, kept: Sequence[int]) -> "Table":
        rows = [[row[i] for i in kept] for row in self.rows]
        return Table([self.headers[i] for i in kept], "".join(self.align[i] for i in kept), rows)


@dataclass(frozen=True)
class Facts:
    """Labelled lines."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Listing:
    code: str


@dataclass(frozen=True)
class Chart:
    """Drawn by the template of this name, in HTML only."""

    template: str
    drawing: object


Block: TypeAlias = str | Table | Facts | Listing | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    only: Literal["terminal", "html"] | None = None


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    answer: str
    notes: Sequence[str]
    sections: Sequence[Section] = field(default_factory=list)
