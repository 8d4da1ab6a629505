"""Running a script, or `-m module`, in this process as Python itself would. Needs no torch."""

import builtins
import importlib.machinery
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from hotlap.basics.files import expanded
from hotlap.targets.spec import MODULE


def python_words(target: str) -> list[str]:
    """What follows `python` on the command line."""
    return target.split(maxsplit=1) if target.startswith(MODULE) else [str(expanded(target))]


def run_as_main(target: str, arguments: Sequence[str]) -> None:
    """`__main__` stays the script's afterwards, as pickles and exit handlers expect."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    first, *module = python_words(target)
    sys.argv[:] = [first, *arguments]
    path = Path(first).absolute()
    if not sys.flags.safe_path:
        # The first entry is for whatever started this process.
        sys.path[0] = str(Path.cwd() if module else path.resolve().parent)
    if module:
        runpy._run_module_as_main(module[0])  # type: ignore[attr-defined]
        return
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __cached__=None, __loader__=loader)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
