"""A table's rows as HTML, split into those that the page opens with and the rest.

A browser needs many seconds to lay out 10,000 rows. The rest therefore go in a <noscript>, which
is only text until the script wants them, and which a reader without scripts sees in full.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from markupsafe import Markup

from hotlap.report.document import Cell, Table

PAGE = 300


@dataclass(frozen=True)
class Rows:
    first: Markup
    rest: Markup


def rows_of(table: Table) -> Rows:
    depths = table.depths or [0] * len(table.rows)
    deepest = _deepest_open(depths)
    first: list[str] = []
    rest: list[str] = []
    for index, (row, depth) in enumerate(zip(table.rows, depths, strict=True)):
        cells = [_cell(cell, align) for cell, align in zip(row, table.align, strict=True)]
        traits = f' data-order="{index}"'
        if table.depths:
            traits += f' style="--depth:{depth}"'
            is_parent = index + 1 < len(depths) and depths[index + 1] > depth
            cells[0] = _cell(row[0], table.align[0], _fold(depth < deepest) if is_parent else "")
        shown = depth <= deepest and len(first) < PAGE
        (first if shown else rest).append(f"<tr{traits}>{''.join(cells)}</tr>\n")
    return Rows(Markup("".join(first)), Markup("".join(rest)))


def _deepest_open(depths: Sequence[int]) -> int:
    """As many whole levels as fit on a page, and at least the root's children."""
    counts, rows = Counter(depths), 0
    for depth in sorted(counts):
        rows += counts[depth]
        if rows > PAGE:
            return max(depth - 1, 1)
    return max(counts, default=0)


def _fold(is_open: bool) -> str:
    state = "true" if is_open else "false"
    return f'<button class="fold" aria-label="Fold or unfold" aria-expanded="{state}"></button>'


def _cell(cell: Cell | str, align: str, before: str = "") -> str:
    if isinstance(cell, str):
        return ('<td class="r">' if align == "r" else "<td>") + f"{before}{escape(cell)}</td>"
    traits = f' class="{align} {escape(cell.tone)}"'
    if cell.bar is not None:
        traits += f' style="--bar:{cell.bar:.1%}"'
    if cell.full:
        traits += f' title="{escape(cell.full)}"'
    return f"<td{traits}>{before}{escape(cell.text)}</td>"
