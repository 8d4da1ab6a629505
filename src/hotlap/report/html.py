"""A document as one HTML file that needs no network."""

import base64
import hashlib
from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from hotlap.report import html_tables
from hotlap.report.document import Document, Section
from hotlap.report.drawing.palette import COLOURS
from hotlap.report.drawing.svg import to_svg
from hotlap.report.text import printable


def to_html(document: Document) -> str:
    return printable(_page().render(document=document, sections=_outline(document)))


def _outline(document: Document) -> list[tuple[Section, bool]]:
    """Each section, and whether it is a main one: "step: Speed" after "step" is a part of that."""
    outline, prefix = [], None
    for section in document.sections:
        if section.only != "terminal":
            is_main = prefix is None or not section.title.startswith(prefix)
            prefix = f"{section.title}: " if is_main else prefix
            outline.append((section, is_main))
    return outline


@cache
def _page() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        kind=lambda block: type(block).__name__, svg=to_svg, rows=html_tables.rows_of
    )
    script = _asset("report.js")
    fixed = {
        "style": Markup(_asset("report.css")),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "colours": COLOURS,
        "page_rows": html_tables.PAGE,
    }
    return environment.from_string(_asset("report.html"), fixed)


def _asset(name: str) -> str:
    return (resources.files("hotlap.report") / "templates" / name).read_text("utf-8")
