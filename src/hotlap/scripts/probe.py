"""A first look at a script, to learn whether it trains."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.basics.files import expanded
from hotlap.recipe import Mode
from hotlap.runners.stepper import OutOfSteps
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.targets.packing import PackedJob

# A script that only calls its models for this long, or this often, is taken for inference.
_CALLS, _SECONDS = 20, 3.0
# One that speaks of training may evaluate first, and gets longer.
_TRAINING_WORDS = re.compile(r"backward|\boptim|Trainer|\.fit\(")
_PATIENCE = 20


def find_mode(packed: PackedJob, scratch: Path) -> Mode:
    runner = ScriptRunner(replace(packed, spec=replace(packed.spec, mode="infer")), {}, scratch)
    runner.start()
    source = expanded(packed.spec.target)
    speaks_of_training = not source.is_file() or _TRAINING_WORDS.search(
        source.read_text(errors="replace")
    )
    patience = _PATIENCE if speaks_of_training else 1
    finder, give_up = runner.finder, time.monotonic() + _SECONDS * patience

    def trains() -> Any:
        return finder.backward_passes or finder.optimizers

    with runner.unbroken(), suppress(OutOfSteps):
        while not trains() and finder.calls < _CALLS * patience**2:
            if finder.calls > 3 and time.monotonic() > give_up:
                break
            runner.advance(1)
    return "train" if trains() else "infer"
