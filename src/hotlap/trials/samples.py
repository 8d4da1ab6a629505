"""The check of any knob that touches a loader: replayed batches can't show what that yields."""

import hashlib
from pathlib import Path

from hotlap.basics.files import write_text
from hotlap.data.loaders.same_stream import check_stream
from hotlap.data.sources import StandIns
from hotlap.knobs.base import Knob
from hotlap.runners.stepper import Stepper


def check_samples(runner: Stepper, scratch: Path) -> str:
    """Recipes with the same loader knobs share one check, through a file in `scratch`."""
    given, tuned = runner.given_data(), runner.data
    if given is None or tuned is None or tuned is given or isinstance(given, StandIns):
        return ""
    knobs = [knob for knob in runner.settings.knobs if type(knob).on_loader is not Knob.on_loader]
    settings = [runner.mode, runner.device.type, *((knob.name, knob.value) for knob in knobs)]
    passed = scratch / f"stream-{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}.txt"
    if not passed.exists():
        write_text(passed, check_stream(given, tuned))
    return passed.read_text()
