"""A document in the terminal."""

import io
from dataclasses import replace

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from hotlap.report.document import Block, Chart, Document, Facts, Listing, Table
from hotlap.report.text import printable

_WRAPPED_WIDTH = 22
_DEEPEST_INDENT = 12
_STYLES = {"good": "green", "bad": "red", "dim": "dim", "": ""}


def show(document: Document, console: Console) -> None:
    """The answer comes last, where the eye is when the command ends."""
    console.print(plain(document.title, "bold"), plain(document.subtitle, "dim"), sep="\n")
    for section in sorted(document.sections, key=lambda each: each.is_beside_answer):
        if section.only == "html":
            continue
        if blocks := [part for block in section.blocks for part in _fitted(block, console.width)]:
            console.print(plain(f"\n{section.title}", "bold underline"))
            for index, block in enumerate(blocks):
                console.print(end="\n" if index else "")
                console.print(renderable(block), soft_wrap=isinstance(block, Listing))
    console.print()
    for note in document.notes:
        console.print(plain(note, "yellow"))
    if document.explanation:
        console.print(plain(document.explanation), end="\n\n")
    console.print(plain(document.answer, "bold"))


def to_text(document: Document) -> str:
    buffer = io.StringIO()
    show(document, Console(file=buffer, width=120, force_jupyter=False, color_system=None))
    return buffer.getvalue()


def plain(text: str, style: str = "") -> Text:
    """Text that neither rich nor the terminal will interpret."""
    return Text(printable(text), style)


def _fitted(block: Block, width: int) -> list[Block]:
    """A table that is too wide goes on below under the same first column, so no figure is cut."""
    if not isinstance(block, Table):
        return [] if isinstance(block, Chart) else [block]
    block = _indented(block)
    needs = [min(widest, _WRAPPED_WIDTH) + 2 for widest in _widths(block)]
    groups = [[0]] if needs else []
    for column in range(1, len(needs)):
        if len(groups[-1]) > 1 and sum(needs[i] for i in (*groups[-1], column)) - 2 > width:
            groups.append([0])
        groups[-1].append(column)
    return [block.with_columns(group) for group in groups]


def _indented(table: Table) -> Table:
    if table.depths is None:
        return table
    rows = [
        [replace(first, text=" " * min(depth, _DEEPEST_INDENT) + first.text), *others]
        for (first, *others), depth in zip(table.cells(), table.depths, strict=True)
    ]
    return Table(table.headers, table.align, rows)


def _widths(table: Table) -> list[int]:
    columns = zip(
        table.headers, *([cell.text for cell in row] for row in table.cells()), strict=True
    )
    return [max(map(cell_len, column)) for column in columns]


def renderable(block: Block) -> RenderableType:
    if isinstance(block, Table):
        table = RichTable(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
        )
        for header, align, widest in zip(block.headers, block.align, _widths(block), strict=True):
            table.add_column(
                plain(header),
                justify="right" if align == "r" else "left",
                overflow="fold",
                no_wrap=widest <= _WRAPPED_WIDTH,
            )
        for row in block.cells():
            table.add_row(*(plain(cell.text, _STYLES[cell.tone]) for cell in row))
        return table
    if isinstance(block, Facts):
        grid = RichTable.grid(padding=(0, 2))
        grid.add_column(overflow="fold", max_width=32)
        grid.add_column(overflow="fold")
        for name, value in block.items:
            grid.add_row(plain(name, "cyan"), plain(value))
        return grid
    return plain(block.code.rstrip()) if isinstance(block, Listing) else plain(str(block), "dim")
