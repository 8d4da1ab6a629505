"""Whose code something is, and which names it uses."""

import dis
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple


class Mentions(NamedTuple):
    # With the strings that could be names, as in getattr(self, "rng").
    attributes: frozenset[str]
    variables: frozenset[str]
    assigned_attributes: frozenset[str]


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Those of the functions and comprehensions inside it too."""
    attributes, variables, assigned = set[str](), set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        name, kind = instruction.argval, instruction.opname
        if isinstance(name, CodeType):
            for found, inner in zip((attributes, variables, assigned), mentions(name), strict=True):
                found |= inner
        elif isinstance(name, str) and name.isidentifier():
            if "GLOBAL" in kind:
                variables.add(name)
            elif any(word in kind for word in ("ATTR", "METHOD", "CONST")):
                attributes.add(name)
            if kind == "STORE_ATTR":
                assigned.add(name)
    return Mentions(frozenset(attributes), frozenset(variables), frozenset(assigned))


@cache
def is_library(module: object) -> bool:
    """Whether the module of this name is installed, as opposed to the user's own."""
    package = str(module).partition(".")[0]
    if package in ("__main__", "__mp_main__"):
        return False
    if package in ("hotlap", "torch"):  # wherever they are
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    if file is None:
        return package in sys.stdlib_module_names
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))
