"""Generated scripts must give the same results plain and under each exact knob.

    python tests/differential.py 200           # the seeds 0 to 199
    python tests/differential.py 1 --first 17  # one of them
    python tests/differential.py 1 --first 17 --show

Each script runs under every exact knob of the registry alone, and then under all together. The
knobs that replace eager execution (compile, TorchScript, the engines) take seconds, so only 2
scripts in 50 get them: one that trains and one that doesn't.
"""

import argparse
import atexit
import gc
import importlib
import math
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from habits import script_for

from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT
from hotlap.knobs.situation import Situation
from hotlap.recipe import label
from hotlap.scripts import launch
from hotlap.scripts.as_python import run_as_main

RELATIVE, ABSOLUTE = 2e-4, 2e-5
BACKEND_PERIOD, BACKEND_SEEDS = 50, (23, 24)
MOST_SECONDS = 300
# Each run would import these for itself.
PRELOADED = ["hotlap.scripts.attachment", "torch.utils.checkpoint", "torch.profiler"]


class Outcome(NamedTuple):
    exit_code: int
    printed: str
    said: str
    weights: dict | None

    @property
    def is_refusal(self):
        """hotlap said more than which recipe it runs with, and which knobs had nothing to do."""
        ours = [line for line in self.said.splitlines() if line.startswith("hotlap: ")]
        return any(NO_EFFECT not in line for line in ours[1:])


def recipes_for(seed, mode):
    """Each exact knob that this machine has, with one of its values, and then all at once."""
    situation = Situation.of_machine(mode, torch.device("cpu"))
    situation, draw = replace(situation, is_script=True, workers=1), random.Random(seed)
    eager, backends = {}, {}
    for name, knob in registry.all_knobs().items():
        values = [
            value
            for value in knob.choices or (2,)
            if not knob.is_off(value)
            and knob.risk(value, mode) == "exact"
            and not registry.why_unavailable({name: value}, situation)
        ]
        if values and any(each.role.is_backend for each in registry.switched_on({name: values[0]})):
            backends[name] = values[0]
        elif values:
            eager[name] = draw.choice(values)
    alone = eager | backends if seed % BACKEND_PERIOD in BACKEND_SEEDS else eager
    return [*({name: value} for name, value in alone.items()), eager]


def run(script, recipe):
    """In a fork, since a recipe lasts as long as its process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "script.py").write_text(script.text)
        sys.stdout.flush()
        if not (child := os.fork()):
            _run_and_exit(folder, recipe, script.mode)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        weights = None if exit_code else torch.load(folder / "final.pt")
        return Outcome(exit_code, *((folder / f).read_text() for f in ("out", "err")), weights)


def _run_and_exit(folder, recipe, mode):
    exit_code = 1
    try:
        os.chdir(folder)
        for descriptor, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        signal.alarm(MOST_SECONDS)
        # Rebuilds PyTorch's thread pool, which autograd's threads would race to do, and abort.
        torch.set_num_threads(1)
        atexit._clear()
        launch.use(recipe, mode=mode)
        run_as_main("script.py", [])
        atexit._run_exitfuncs()
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)


def disagreement(ours, plain):
    if ours.exit_code:
        return f"exit code {ours.exit_code}: {ours.said.strip().splitlines()[-1:]}"
    lines, expected = ours.printed.splitlines(), plain.printed.splitlines()
    if len(lines) != len(expected):
        return f"printed {len(lines)} lines instead of {len(expected)}"
    for line, wanted in zip(lines, expected, strict=True):
        words, others = line.split(), wanted.split()
        if len(words) != len(others) or not all(map(_agree, words, others)):
            return f"printed `{line}` instead of `{wanted}`"
    try:
        torch.testing.assert_close(ours.weights, plain.weights, rtol=RELATIVE, atol=ABSOLUTE)
    except AssertionError as error:
        return f"final weights differ: {' '.join(str(error).split())}"
    return None


def _agree(word, other):
    try:
        return math.isclose(float(word), float(other), rel_tol=RELATIVE, abs_tol=ABSOLUTE)
    except ValueError:
        return word == other


def check(seeds):
    """Prints each disagreement, and returns the counts."""
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
    for name in PRELOADED:
        importlib.import_module(name)
    registry.all_knobs()
    gc.freeze()  # or each fork would copy every page that the collector visits
    counts = Counter(scripts=0, runs=0, refusals=0, disagreements=0)
    for seed in seeds:
        script = script_for(seed)
        if (plain := run(script, {})).exit_code:
            raise RuntimeError(f"the script of seed {seed} fails without hotlap:\n{plain.said}")
        counts["scripts"] += 1
        for recipe in recipes_for(seed, script.mode):
            outcome = run(script, recipe)
            counts.update(runs=1, refusals=outcome.is_refusal)
            if problem := disagreement(outcome, plain):
                counts["disagreements"] += 1
                print(f"seed {seed} ({', '.join(script.habits)}), {label(recipe)}: {problem}")
    return counts


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int, help="how many scripts")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", action="store_true", help="only print the scripts")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show:
        print(*(script_for(seed).text for seed in seeds), sep="\n")
        return 0
    counts = check(seeds)
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    return 1 if counts["disagreements"] else 0


if __name__ == "__main__":
    sys.exit(main())
