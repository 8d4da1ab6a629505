"""A document's short form as GitHub's Markdown, for a pull request."""

import re

from hotlap.report.document import Block, Cell, Chart, Document, Facts, Listing, Section, Table
from hotlap.report.text import printable

_OPEN_SECTIONS = 2
# GitHub makes links, mentions and emoji of these whatever is escaped, except in a code span.
_LINKED = r"(?:\w+://|www\.)[\w./%?=&+:#@-]*|@\w[\w./-]*|#\d+|(?<!\w):[a-z][\w+-]*:"
# An underscore inside a word is no markup, and knobs' names are full of them.
_MARKUP = r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]"
_SPECIAL = re.compile(f"((?:{_LINKED})+)|{_MARKUP}")


def to_markdown(document: Document) -> str:
    parts = [f"## {_escaped(document.title)}", _escaped(document.subtitle)]
    parts += [f"**{_escaped(document.answer)}**"] if document.answer.strip() else []
    parts += [_escaped(document.explanation)] if document.explanation else []
    parts += [f"> {_escaped(note)}" for note in document.notes]
    shown = [each for each in document.sections if each.only != "html"]
    parts += [_section(each) for each in shown if each.is_beside_answer]
    sections = [part for each in shown if not each.is_beside_answer and (part := _section(each))]
    parts += sections[:_OPEN_SECTIONS]
    if folded := sections[_OPEN_SECTIONS:]:
        parts += ["<details><summary>More</summary>", *folded, "</details>"]
    return "\n\n".join(parts) + "\n"


def _section(section: Section) -> str:
    blocks = [written for block in section.blocks if (written := _block(block))]
    return "\n\n".join([f"### {_escaped(section.title)}", *blocks]) if blocks else ""


def _block(block: Block) -> str:
    match block:
        case Chart():
            return ""
        case Table():
            return _table(block) if block.headers else ""
        case Facts():
            return "\n".join(f"- {_bold(name)}: {_escaped(value)}" for name, value in block.items)
        case Listing():
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.code))])
            return f"{fence}\n{printable(block.code.rstrip())}\n{fence}"
    return _escaped(block)


def _table(table: Table) -> str:
    def cell(each: Cell) -> str:
        return _bold(each.text) if each.tone in ("good", "bad") else _escaped(each.text)

    rows = [[cell(each) for each in row] for row in table.cells()]
    for row, depth in zip(rows, table.depths or (), strict=False):
        row[0] = "&ensp;" * depth + row[0]
    rule = ["--:" if align == "r" else "---" for align in table.align]
    lines = [[_escaped(header) for header in table.headers], rule, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bold(text: str) -> str:
    return f"**{_escaped(text)}**" if text.strip() else ""


def _escaped(text: str) -> str:
    def harmless(found: re.Match[str]) -> str:
        return f"`{found[1]}`" if found[1] else f"\\{found[0]}"

    line = "<br>".join(
        _SPECIAL.sub(harmless, s.strip()) for s in printable(text).strip().split("\n")
    )
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)  # or it would start a list
