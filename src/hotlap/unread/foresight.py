"""Signs in the job's own source that it may read gradients later, as in every hundredth step."""

import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

_IN_CODE = r"(?m)^[^#\n]*?"
_READS = re.compile(
    _IN_CODE + r"""(\._?grad\b(?!\s*\(|\s*=\s*None)|clip_grad\w*|\bgrad_norm\b|["']grad["'])"""
)
# In a loop that clears after its update, an optimizer made later begins by applying all that its
# weights have gathered.
_IN_THE_SAME_STEP = r"(?![ \t]*(?:for|while|def)\b|.*\.backward\().*\n"
_CLEARS_LAST = re.compile(rf"\.step\(.*\n(?:{_IN_THE_SAME_STEP})*?.*\.zero_grad\(")
_TAKES_WEIGHTS = re.compile(
    _IN_CODE + r"(add_param_group|\b(?:SGD|\w?Adam\w*|RMSprop|Adagrad|Adadelta)\()"
)


def mention_of_gradients() -> str:
    """Where the running code, or a module that it has imported from beside it, has such a sign."""
    for path in sorted(_own_files()):
        with suppress(OSError):
            source = path.read_text(encoding="utf-8", errors="replace")
            takers = (
                list(_TAKES_WEIGHTS.finditer(source))[1:] if _CLEARS_LAST.search(source) else []
            )
            if found := _READS.search(source) or next(iter(takers), None):
                line = source.count("\n", 0, found.end()) + 1
                return f"line {line} of {path.name} has `{found[1]}`"
    return ""


def _own_files() -> set[Path]:
    installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "scripts")]
    installed.append(Path(__file__).parents[1])

    def is_own(path: Path) -> bool:
        is_library = "site-packages" in path.parts or any(map(path.is_relative_to, installed))
        return path.suffix == ".py" and not is_library

    running, frame = set(), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        running.add(Path(frame.f_code.co_filename).absolute())
    running = set(filter(is_own, running))
    folders = tuple(f"{path.parent}" for path in running)
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    beside = (Path(file) for file in files if isinstance(file, str) and file.startswith(folders))
    return running | set(filter(is_own, beside))
