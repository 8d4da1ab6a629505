"""The tables of whole jobs."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from job_cases import Job
from outside import printed_after, speedup
from recording import interval, table

TITLES = {"plain": "Plain", "by-hand": "By hand", "hotlap": "hotlap"}
LOSS_TOLERANCE = 1e-4  # relative, for sums that are taken in another order


@dataclass(frozen=True)
class Measured:
    job: Job
    folder: Path
    recipe: str
    # What `tune` expected each variant to take.
    estimates: dict[str, float]
    # Of each variant, in each round.
    runs: dict[str, list[dict]]

    def seconds(self, variant):
        return median(run["seconds"] for run in self.runs[variant])

    def gains(self, shown):
        return [
            shown(speedup(self.runs[rival], self.runs["hotlap"])) if rival in self.runs else ""
            for rival in ("plain", "by-hand")
        ]

    def times(self):
        return [f"{self.seconds(name):.0f} s" if name in self.runs else "" for name in TITLES]

    def results(self, variant):
        """How they compare with the plain job's, in the first round."""
        pair = variant, "plain"
        ours, plain = (self.runs[name][0] for name in pair)
        if self.job.trains:
            return " against ".join(printed_after("mean loss", run) for run in (ours, plain))
        if (self.folder / "plain.npy").exists():
            ours, plain = (np.load(self.folder / f"{name}.npy") for name in pair)
            return f"mean cosine {(ours * plain).sum(1).mean():.4f}"
        ours, plain = (printed_after("texts", run).split() for run in (ours, plain))
        return f"{sum(map(str.__eq__, ours, plain))} of {len(plain)} texts the same"


def _speeds(jobs, shown):
    rows = ([each.job.title, *each.times(), *each.gains(shown)] for each in jobs)
    return table(["Job", *TITLES.values(), "Over plain", "Over by hand"], rows)


def headline(jobs):
    return _speeds(jobs, lambda figures: f"{figures[0]:.2f}×")


def details(jobs):
    def row(each):
        errors = (value / each.seconds(name) - 1 for name, value in each.estimates.items())
        peaks = (max(run["peak_bytes"] for run in runs) / 2**30 for runs in each.runs.values())
        return [
            each.job.title,
            each.recipe,
            each.results("hotlap"),
            ", ".join(f"{error:+.0%}" for error in errors),
            ", ".join(f"{peak:.1f}" for peak in peaks),
        ]

    header = [
        "Job",
        "Recipe",
        "hotlap's mean loss or results, against plain",
        "Error of `tune`'s estimate: plain, tuned",
        "Peak GiB: plain, by hand, hotlap",
    ]
    return f"{_speeds(jobs, interval)}\n{table(header, map(row, jobs))}"


def losses(runs):
    """The table, and whether all agree with the plain job."""
    found = {name: float(printed_after("mean loss", run)) for name, run in runs.items()}
    gaps = {name: abs(loss / found["plain"] - 1) for name, loss in found.items()}
    rows = [[TITLES[name], f"{found[name]:.6f}", f"{gap:.0e}"] for name, gap in gaps.items()]
    text = table(["", "Mean loss", "Relative difference"], rows)
    return text, max(gaps.values()) <= LOSS_TOLERANCE
