"""Whole runs of the CIFAR script, timed from outside: plain Python against `hotlap run`.

python benchmarks/script_epochs.py RECIPE [RECIPE...] [--rounds 2] -- SCRIPT_ARGUMENTS
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "examples" / "scripts" / "cifar.py"


def main() -> None:
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", help='files or knob=value; "baseline" is empty')
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args(sys.argv[1:cut])
    commands = {"python": [sys.executable, str(SCRIPT)]}
    for recipe in args.recipes:
        commands[recipe] = [
            sys.executable,
            "-m",
            "hotlap",
            "run",
            str(SCRIPT),
            "--recipe",
            recipe,
            "--",
        ]
    for seed in range(args.rounds):
        # Each round has its own seed, and the order alternates so that drift favours nobody.
        for name in list(commands)[:: -1 if seed % 2 else 1]:
            with tempfile.TemporaryDirectory() as out:
                words = [*commands[name], *sys.argv[cut + 1 :], f"--seed={seed}", f"--out={out}"]
                began = time.perf_counter()
                printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
                whole = time.perf_counter() - began
            training = sum(map(float, re.findall(r"trained in ([\d.]+) s", printed)))
            last = printed.splitlines()[-1].rpartition(",")[0]
            print(
                f"seed {seed}, {name}: {whole:.1f} s, {training:.1f} s training; {last}", flush=True
            )


if __name__ == "__main__":
    main()
