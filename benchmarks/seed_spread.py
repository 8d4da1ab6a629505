"""Is the small CNN's accuracy under a recipe within the spread of three plain seeds?

python benchmarks/seed_spread.py --data DATA --recipe RECIPE, where the recipe is tune's run folder
or settings such as cache=on,pipeline=batched.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from answers import JOBS
from recording import table
from whole_jobs import CASES, TITLES, commands, kept_run

SEEDS = 0, 1, 2


def accuracy(folder, name, command):
    kept_run(folder, name, command)
    return float(re.search(r"held-out accuracy (\S+)", (folder / f"{name}.log").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    found = {"plain": [], "hotlap": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kept_run(folder, "photos", [sys.executable, JOBS / "images.py", args.data])
        for seed in SEEDS:
            own = [f"--data={args.data}", f"--epochs={args.epochs}", f"--seed={seed}"]
            variants = commands(CASES["photos-cnn"], ["--recipe", args.recipe], own)
            for name, scores in found.items():
                scores.append(accuracy(folder, f"seed-{seed}-{name}", variants[name]))
    rows = [
        [TITLES[name], *(f"{each:.1%}" for each in (*scores, fmean(scores)))]
        for name, scores in found.items()
    ]
    print(table(["", *(f"Seed {seed}" for seed in SEEDS), "Mean"], rows))
    is_within = min(found["plain"]) <= round(fmean(found["hotlap"]), 4) <= max(found["plain"])
    print(f"hotlap's mean is {'within' if is_within else 'outside'} the plain job's range.")
    return int(not is_within)


if __name__ == "__main__":
    sys.exit(main())
