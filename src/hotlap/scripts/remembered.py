"""The recipes that `run --tune` has found, each kept for as long as its job stays the same."""

import hashlib
import importlib.metadata
import json
import os
import platform
import sys
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path

from hotlap.basics.files import cache_folder
from hotlap.machine.limits import usable_cores
from hotlap.scripts.as_python import python_words
from hotlap.version import __version__


def recipe_file(target: str, words: list[str]) -> Path:
    """Where the recipe belongs, for this code on this machine, tuned with these `words`."""
    machine = [platform.node(), usable_cores(), os.environ.get("CUDA_VISIBLE_DEVICES")]
    software = [sys.executable, __version__, importlib.metadata.version("torch")]
    digest = hashlib.sha256(json.dumps([words, str(Path.cwd()), machine, software]).encode())
    for source in _sources(target):
        digest.update(source.read_bytes())
    return cache_folder() / "recipes" / f"{digest.hexdigest()[:32]}.toml"


def _sources(target: str) -> list[Path]:
    """The script, and the modules beside it that it imports. None of them is run."""
    first, *module = python_words(target)
    finder = ModuleFinder([str(Path.cwd() if module else Path(first).resolve().parent)])
    # Python itself will report these, in its own words.
    with suppress(ImportError, SyntaxError):
        if module:
            finder.import_hook(module[0], fromlist=["__main__"])
        else:
            finder.run_script(first)
    files = (vars(each)["__file__"] for each in finder.modules.values())
    return sorted(Path(file) for file in files if file)
