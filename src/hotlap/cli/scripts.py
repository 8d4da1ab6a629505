"""`hotlap run`."""

import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotlap import recipe as recipes
from hotlap.basics.files import expanded, write_text
from hotlap.cli.options import check_knob_names
from hotlap.errors import BadInput, HotlapError, missing_file, unknown
from hotlap.processes.torchrun import is_a_rank
from hotlap.recipe import Mode, Recipe, Value
from hotlap.results import folder as folders
from hotlap.scripts import launch, remembered
from hotlap.scripts.as_python import python_words
from hotlap.targets.spec import MODULE, is_script


def run_script(arguments: Namespace) -> None:
    """This process becomes the script's, so signals and the exit code are the script's own."""
    target = arguments.target
    if not is_script(target):
        raise BadInput(f"run takes a script, train.py or -m module. For {target}, see hotlap train")
    if not (target.startswith(MODULE) or expanded(target).is_file()):
        raise missing_file("script", Path(target))
    check_knob_names(arguments)
    layers = [recipes.parse(source) for source in (arguments.recipe, *arguments.set) if source]
    recipe = {name: value for layer in layers for name, value in layer.items()}
    mode: Any = arguments.mode or next((layer.mode for layer in layers if layer.mode), None)
    if mode not in (None, *recipes.MODES):
        raise unknown("mode", mode, recipes.MODES)
    if arguments.tune:
        recipe = tuned = _tuned(arguments, recipe, mode or "train")
        mode = tuned.mode or mode
    elif arguments.budget is not None or arguments.steps is not None or arguments.exact:
        raise BadInput("--budget, --steps and --exact are for run --tune")
    if not recipe and (arguments.recipe or arguments.tune):
        launch.say("the recipe is empty, so the script runs as it is written")
    command = launch.command(target, list(arguments.arguments), recipe, mode)
    if sys.platform == "win32":  # where exec leaves the console before the script is done
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def _tuned(arguments: Namespace, base: Mapping[str, Value], mode: Mode) -> Recipe:
    """The recipe that was found for this job before, or else one that is found now."""
    if is_a_rank():
        raise BadInput("tune measures one process, so --tune can't run under torchrun")
    words = ["tune", *python_words(arguments.target), "--mode", mode, "--set", recipes.label(base)]
    words += ["--exact"] * arguments.exact
    words += [] if arguments.budget is None else ["--budget", str(arguments.budget)]
    words += [] if arguments.steps is None else ["--steps", str(arguments.steps)]
    own = ["--", *arguments.arguments]
    kept = remembered.recipe_file(arguments.target, words + own)
    if kept.is_file():
        launch.say(f"this job was tuned before. To tune it again, delete {kept}")
        return recipes.parse(kept)
    out = folders.fresh_name("tune", arguments.target)
    # In a process of its own, and not on stdout or stdin, which are the script's.
    command = [sys.executable, "-m", "hotlap", *words, "--out", str(out), *own]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr) as tuning:
        try:
            tuning.wait()
        finally:  # after Ctrl-C or SIGTERM it keeps what it has measured, and ends its workers
            tuning.terminate()
            tuning.wait()
    if tuning.returncode:
        kind = BadInput if tuning.returncode == BadInput.exit_code else HotlapError
        raise kind("tuning failed, so the script was not run")
    found = recipes.parse(out)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_text(kept, recipes.to_toml(found, found.mode or mode))
    return found
