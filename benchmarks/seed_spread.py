"""Is an image job's accuracy under a recipe within the spread of three plain seeds?

python benchmarks/seed_spread.py --data DATA --recipe RECIPE, where the recipe is tune's run folder
or settings such as cache=on,pipeline=batched.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from job_cases import CASES
from job_tables import TITLES
from outside import JOBS, kept_run, printed_after
from recording import table

SEEDS = 0, 1, 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--job", default="photos-cnn", help="one that prints a held-out accuracy")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    found = {"plain": [], "hotlap": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kept_run(folder, "photos", [sys.executable, JOBS / "images.py", args.data])
        for seed in SEEDS:
            own = [f"--data={args.data}", f"--epochs={args.epochs}", f"--seed={seed}"]
            variants = CASES[args.job].commands(["--recipe", args.recipe], own)
            for name, scores in found.items():
                run = kept_run(folder, f"seed-{seed}-{name}", variants[name])
                scores.append(float(printed_after("held-out accuracy", run)))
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
