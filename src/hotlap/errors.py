"""Errors that carry their exit code, and the wording that they share."""

import difflib
import os
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path


class HotlapError(Exception):
    """The job failed. The message is complete: the command line shows it without a traceback."""

    exit_code = 1

    def __init__(self, message: str = "") -> None:
        # A DataLoader raises a worker's error again, with the whole traceback as its message.
        if message.startswith(f"Caught {type(self).__name__} in DataLoader worker"):
            message = message.rpartition(f"{type(self).__name__}: ")[2].strip()
        super().__init__(message)


class BadInput(HotlapError, ValueError):
    """An argument or a file is wrong."""

    exit_code = 2


class Unavailable(BadInput):
    """A setting can't be used on this machine or with this workload."""


class Rejected(HotlapError):
    """A setting changes the results by more than it may."""


class Place(str):
    """A note on an exception that says where it arose."""


def unknown(what: str, given: object, valid: Iterable[object]) -> BadInput:
    """An error for a name that isn't among `valid`, pointing to the nearest one that is."""
    names = [str(name) for name in valid]
    message = f"unknown {what} {str(given)!r}."
    if nearest := difflib.get_close_matches(str(given), names, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if 0 < len(names) <= 24:
        message += f" Choose from: {', '.join(names)}."
    return BadInput(message)


def missing_file(what: str, path: Path) -> BadInput:
    message = f"{what} not found: {path}"
    try:
        siblings = [entry.name for entry in path.parent.iterdir()]
    except (OSError, ValueError):  # ValueError: a null character
        siblings = []
    if nearest := difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.7):
        message += f". Did you mean {path.parent / nearest[0]}?"
    return BadInput(message)


def not_installed(packages: str, extra: str) -> str:
    return f'{packages} not installed: pip install ".[{extra}]" in the hotlap folder'


def first_few(items: Sequence[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def one_line(error: BaseException) -> str:
    """The exception's type and the gist of its message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Loader workers and TorchScript send a whole traceback, with the cause at its end.
    if any(line.startswith(("Original Traceback", "Traceback of")) for line in lines):
        lines = [next((line for line in reversed(lines) if "Error" in line), lines[-1])]
    gist = " ".join(lines[:2])
    if len(gist) > 300:
        gist = gist[:300] + "..."
    line = f"{type(error).__name__}: {gist}" if gist else type(error).__name__
    return line + "".join(f" ({place})" for place in places_of(error))


def places_of(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if isinstance(note, Place)]


def user_traceback(error: BaseException) -> str:
    """The traceback without the frames of hotlap, torch and Python; empty if none is left."""
    if os.environ.get("HOTLAP_TRACEBACK"):
        return "".join(traceback.format_exception(error)).rstrip()
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    if not frames and not isinstance(error, SyntaxError) and "Original Traceback" not in str(error):
        return ""
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return "".join(lines).rstrip()


def is_users_file(filename: str) -> bool:
    """Any code but that of hotlap, torch and Python."""
    path, packages = Path(filename), Path(sysconfig.get_path("purelib"))
    if filename.startswith("<frozen") or path.is_relative_to(Path(__file__).parent):
        return False
    if path.is_relative_to(packages):
        return not path.is_relative_to(packages / "torch")
    return not path.is_relative_to(sysconfig.get_path("stdlib"))
