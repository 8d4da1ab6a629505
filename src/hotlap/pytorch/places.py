"""Where in the user's code something is made or called, and under which name."""

import linecache
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

_PASSING_THROUGH = (str(Path(__file__).parent.parent), str(Path(nn.__file__).parent.parent))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
_FRAMES_SEARCHED = 4


class Place(NamedTuple):
    file: str
    line: int
    text: str
    path: str = ""

    @classmethod
    def at(cls, file: str, line: int) -> "Place":
        return cls(Path(file).name, line, linecache.getline(file, line).strip(), file)

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" + (f" (`{self.text}`)" if self.text else "")


def calling_place() -> Place | None:
    """None where a library made the call, since the user then has no such line."""
    frame = next(callers(sys._getframe()), None)
    if frame is None or frame.f_code.co_filename.startswith(_LIBRARIES):
        return None
    return Place.at(frame.f_code.co_filename, frame.f_lineno)


def is_users_file(path: str) -> bool:
    return not path.startswith((*_LIBRARIES, *_PASSING_THROUGH, "<"))


def users_modules() -> dict[str, dict[str, Any]]:
    """The variables of each of the user's own modules that is loaded, by its file."""
    loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    by_file = {str(names.get("__file__")): names for names in loaded}
    return {file: by_file[file] for file in by_file if file.endswith(".py") and is_users_file(file)}


def name_of(module: nn.Module) -> str:
    """The variable or attribute that the callers know it by; or else its class."""
    for frame, _ in zip(callers(sys._getframe()), range(_FRAMES_SEARCHED), strict=False):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            owner = frame.f_locals.get("self")
            attributes = owner._modules if isinstance(owner, nn.Module) else {}
            for names in (frame.f_locals, attributes, frame.f_globals):
                for name, value in names.items():
                    if value is module and name.isidentifier() and name != "self":
                        return name
    return type(module).__name__


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame outwards, without those of hotlap and of PyTorch."""
    while frame:
        if not frame.f_code.co_filename.startswith(_PASSING_THROUGH):
            yield frame
        frame = frame.f_back
