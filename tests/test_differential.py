"""A few of the generated scripts. `python tests/differential.py 200` runs many."""

import re
import subprocess
import sys
from pathlib import Path

from habits import script_for

# Between them these have most of the habits.
SEEDS = [1, 7, 9, 10, 11, 22, 38]

# The first gives right outputs and gradients, so only what the script does with its views shows it.
FAULTY_KNOBS = """
from hotlap.knobs.base import Knob

class Moving(Knob):
    name = "moving"
    def on_model(self, model):
        for weight in model.parameters():
            weight.data = weight.data.clone()
    def read_back(self):
        return "moved"

class Drifting(Moving):
    name = "drifting"
    def on_model(self, model):
        model.head.bias.data += 0.001  # which changes no loss
"""


def differential(seeds, prelude=""):
    """In a process of its own, since this one's threads would not survive the forks."""
    code = f"{prelude}\nimport differential\nprint(dict(differential.check({seeds})))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_generated_scripts_give_the_same_results_under_every_exact_knob():
    printed = differential(SEEDS)
    assert "'disagreements': 0" in printed, printed
    assert int(re.search(r"'runs': (\d+)", printed)[1]) >= 6 * len(SEEDS)


def test_new_knobs_join_by_themselves_and_faulty_ones_are_found():
    assert "average from data" in script_for(10).habits
    printed = differential([10], FAULTY_KNOBS)
    assert re.search("moving=on: printed `average", printed), printed
    assert re.search("drifting=on: (printed `average|final weights differ)", printed), printed
    assert "'disagreements': 3" in printed
