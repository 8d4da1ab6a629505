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
_CALLS, _SECONDS = 20, 0.5
# One that speaks of training may evaluate first, and gets longer.
_TRAINING_WORDS = re.compile(r"backward|\boptim|Trainer|\.fit\(")
_PATIENT_CALLS, _PATIENT_SECONDS = 8000, 60.0


def find_mode(packed: PackedJob, scratch: Path) -> Mode:
    runner = ScriptRunner(replace(packed, spec=replace(packed.spec, mode="infer")), {}, scratch)
    runner.start()
    source = expanded(packed.spec.target)
    speaks_of_training = not source.is_file() or _TRAINING_WORDS.search(
        source.read_text(errors="replace")
    )
    calls, seconds = (
        (_PATIENT_CALLS, _PATIENT_SECONDS) if speaks_of_training else (_CALLS, _SECONDS)
    )
    finder, give_up = runner.finder, time.monotonic() + seconds

    def trains() -> Any:
        return finder.backward_passes or finder.optimizers

    with runner.unbroken(), suppress(OutOfSteps):
        while not trains() and finder.calls < calls:
            if finder.calls > 1 and time.monotonic() > give_up:
                break
            runner.advance(1)
    return "train" if trains() else "infer"
