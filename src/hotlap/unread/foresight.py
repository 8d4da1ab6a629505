"""Signs in the job's own source that it may read gradients later, as in every hundredth step."""

import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

_READS = re.compile(r"^[^#\n]*?(\._?grad\b(?!\s*\(|\s*=\s*None)|clip_grad\w*|[\"']grad[\"'])", re.M)


def mention_of_gradients() -> str:
    """Where the running code, or a module that it has imported from beside it, has such a sign."""
    for path in sorted(_own_files()):
        with suppress(OSError):
            source = path.read_text(encoding="utf-8", errors="replace")
            if found := _READS.search(source):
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
