"""Keeping torch.compile's cache whole when a worker is killed.

Inductor has the compiler write straight into the cache, and trusts any file that it finds there.
Half a library would fail every later compilation of that model, outside hotlap too.
"""

import shlex
from pathlib import Path
from types import ModuleType

from hotlap.basics.files import replacing
from hotlap.basics.importing import when_imported


def cache_only_finished_builds() -> None:
    when_imported("torch._inductor.cpp_builder", _build_aside)


def _build_aside(builder: ModuleType) -> None:
    run = getattr(builder, "run_compile_cmd", None)
    if run is None:
        return

    def run_then_rename(cmd_line: str, cwd: str) -> None:
        words = shlex.split(cmd_line)
        if "-o" not in words:  # MSVC
            run(cmd_line, cwd)
            return
        place = words.index("-o") + 1
        with replacing(Path(cwd, words[place])) as partial:
            words[place] = str(partial)
            run(shlex.join(words), cwd)

    vars(builder)["run_compile_cmd"] = run_then_rename
