"""A document as one HTML file that needs no network."""

from functools import cache

import jinja2

from hotlap.report.document import Document
from hotlap.report.text import printable


def to_html(document: Document) -> str:
    return printable(_templates().get_template("report.html").render(document=document))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hotlap.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment
