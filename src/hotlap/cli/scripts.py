"""`hotlap run`."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from hotlap import recipe as recipes
from hotlap.errors import BadInput, missing_file, unknown
from hotlap.files import expanded
from hotlap.scripts import launch
from hotlap.targets.spec import MODULE, is_script


def run_script(arguments: Namespace) -> None:
    """This process becomes the script's, so signals and the exit code are the script's own."""
    target = arguments.target
    if not is_script(target):
        raise BadInput(f"run takes a script, train.py or -m module. For {target}, see hotlap train")
    if not (target.startswith(MODULE) or expanded(target).is_file()):
        raise missing_file("script", Path(target))
    layers = [recipes.parse(source) for source in (arguments.recipe, *arguments.set) if source]
    recipe = {name: value for layer in layers for name, value in layer.items()}
    mode: Any = arguments.mode or next((layer.mode for layer in layers if layer.mode), "train")
    if mode not in recipes.MODES:
        raise unknown("mode", mode, recipes.MODES)
    command = launch.command(target, list(arguments.arguments), recipe, mode)
    if sys.platform == "win32":  # where exec leaves the console before the script is done
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
