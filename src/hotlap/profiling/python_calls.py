"""`profile.prof`: a few steps under cProfile."""

import cProfile
from pathlib import Path

from hotlap.runners.stepper import Stepper

CPROFILE = "profile.prof"


def run_cprofile(runner: Stepper, steps: int, folder: Path) -> None:
    with cProfile.Profile() as profile:
        runner.advance(steps)
    profile.dump_stats(folder / CPROFILE)
