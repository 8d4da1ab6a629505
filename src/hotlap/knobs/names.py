"""The knobs' names, read from their source, so that nothing need be imported to know them."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from hotlap.errors import unknown

_NAME = re.compile(r'^    name = "(\w+)"$', re.MULTILINE)


@cache
def knob_modules() -> dict[str, str]:
    folder = Path(__file__).parent
    return {
        name: ".".join(("hotlap.knobs", *path.relative_to(folder).with_suffix("").parts))
        for path in folder.rglob("*.py")
        for name in _NAME.findall(path.read_text(encoding="utf-8"))
    }


def knob_names() -> list[str]:
    return sorted(knob_modules())


def require_known(names: Iterable[str]) -> None:
    known = knob_names()
    for name in names:
        if name not in known:
            raise unknown("knob", name, known)
