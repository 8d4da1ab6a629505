"""The slow imports that a job begins with, for the fork server to make once for all its workers."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# Only these are known to start nothing at import that a fork would break.
_LIBRARIES = (
    "accelerate",
    "datasets",
    "diffusers",
    "lightning",
    "matplotlib",
    "pandas",
    "peft",
    "pytorch_lightning",
    "scipy",
    "sentence_transformers",
    "sklearn",
    "timm",
    "torchmetrics",
    "transformers",
)
_SETS_UP_IMPORTS = re.compile(r"environ|putenv|dotenv|\bsys\.")
# What the fork server spent on importing hotlap's own modules, which the user's job doesn't.
own_import_seconds: list[float] = []


def in_libraries(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name.partition(".")[0] in _LIBRARIES]


def leading_imports(file: Path) -> list[str]:
    """Those that come before the file does anything, such as setting a variable that they read."""
    names = []
    with suppress(OSError, SyntaxError, ValueError):  # running it will report these
        for name in _imports(file, file.parent, set()):
            if name is None:
                break
            names.append(name)
    return in_libraries(names)


def _imports(file: Path, folder: Path, seen: set[Path]) -> Iterator[str | None]:
    """In order, through the modules beside it, with None for a statement that could affect them."""
    seen.add(file)
    for statement in ast.parse(file.read_bytes()).body:
        match statement:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), aliases, 0):
                names = [module, *(f"{module}.{alias.name}" for alias in aliases)]
            case ast.FunctionDef() | ast.ClassDef() | ast.Expr(ast.Constant()):
                continue
            case ast.Assign([ast.Name()]) | ast.AnnAssign(ast.Name()):
                if _SETS_UP_IMPORTS.search(ast.unparse(statement)):
                    yield None
                continue
            case ast.If(ast.Compare(ast.Name("__name__"))) if len(seen) > 1:
                continue
            case _:
                yield None
                continue
        for name in names:
            top = folder / name.partition(".")[0]
            if not (top.is_dir() or top.with_suffix(".py").is_file()):
                yield name
                continue
            path = folder.joinpath(*name.split("."))
            for own in (top / "__init__.py", path / "__init__.py", path.with_suffix(".py")):
                if own.is_file() and own not in seen:
                    yield from _imports(own, folder, seen)
