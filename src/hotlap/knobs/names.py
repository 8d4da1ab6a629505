"""The knobs' names, read from their source, so that a misspelt one is found without torch."""

import re
from collections.abc import Iterable
from pathlib import Path

from hotlap.errors import unknown

_NAME = re.compile(r'^    name = "(\w+)"$', re.MULTILINE)


def knob_names() -> list[str]:
    sources = (path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("*.py"))
    return sorted(name for source in sources for name in _NAME.findall(source))


def require_known(names: Iterable[str]) -> None:
    known = knob_names()
    for name in names:
        if name not in known:
            raise unknown("knob", name, known)
