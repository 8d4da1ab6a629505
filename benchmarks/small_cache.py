"""With data ten times the cache's limit: does it keep to that, and is the job no slower?

python benchmarks/small_cache.py --data DATA, with the folder that whole_jobs.py takes.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from outside import (
    HOTLAP,
    JOBS,
    compile_hotlap,
    in_turns,
    kept_run,
    positive,
    printed_after,
    speedup,
)
from recording import interval, table

PHOTO_BYTES, MIB = 640 * 480 * 3, 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--samples", type=positive, default=1000, help="at most 1000")
    parser.add_argument("--rounds", type=positive, default=2)
    args = parser.parse_args()
    limit = args.samples * PHOTO_BYTES / 10 / MIB
    script, own = JOBS / "whole_photos.py", [f"--data={args.data}", f"--samples={args.samples}"]
    run = ["env", f"HOTLAP_CACHE_MIB={limit}", *HOTLAP, "run", script, "--set"]
    variants = {"plain": [sys.executable, script, *own]}
    variants |= {recipe: [*run, recipe, "--", *own] for recipe in ("cache=memory", "cache=on")}
    compile_hotlap()
    with tempfile.TemporaryDirectory() as folder:
        kept_run(Path(folder), "photos", [sys.executable, JOBS / "images.py", args.data])
        runs = in_turns(Path(folder), variants, args.rounds)

    def largest(name, key):
        return max(each[key] for each in runs[name]) / MIB

    def row(name):
        return [
            name,
            f"{median(each['seconds'] for each in runs[name]):.1f}",
            interval(speedup(runs["plain"], runs[name])),
            f"{largest(name, 'cache_bytes'):,.1f} MiB",
            f"{largest(name, 'peak_bytes'):,.0f} MiB",
            printed_after("mean loss", runs[name][0]),
        ]

    print(f"The decoded photos take {10 * limit:,.0f} MiB, and the limit is {limit:,.1f} MiB.\n")
    header = ["", "Seconds", "Over plain", "Cache in memory", "Peak memory", "Mean loss"]
    print(table(header, map(row, runs)))
    return int(any(largest(name, "cache_bytes") > limit for name in runs))


if __name__ == "__main__":
    sys.exit(main())
