"""Whole jobs that generate or embed, timed from outside: plain, by hand, and under `hotlap run`.

make bench-inference OPTIONS="distilgpt2 embed", or python benchmarks/inference_jobs.py [JOB...]

Each job is tuned twice, with --exact and without. Before the rounds, each variant runs briefly
once, so that it has converted its model. The speech of `whisper` is made by espeak-ng.
As with whole_jobs.py, naming the same --work again goes on after an interruption.
"""

import argparse
import json
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from answers import HOTLAP, JOBS
from recording import interval, knobs, table
from whole_jobs import Failed, compile_hotlap, hardware, in_turns, kept_run, positive, say, spread

CASES = {
    "distilgpt2": ["continue_texts.py"],
    "smollm2": ["continue_texts.py", "--model=HuggingFaceTB/SmolLM2-135M", "--steps=10"],
    "t5": ["summarize.py"],
    "whisper": ["transcribe.py"],
    "embed": ["embed.py"],
}
# Each with its title, and its rival by hand.
VARIANTS = {
    "plain": ("Plain", None),
    "by-hand": ("By hand, fp32", None),
    "exact": ("hotlap, --exact", "by-hand"),
    "by-hand-int8": ("By hand, int8", None),
    "approximate": ("hotlap", "by-hand-int8"),
}


def tuned(folder, kind, script, arguments, budget):
    run = folder / kind
    if not (folder / f"tune-{kind}.json").exists():
        shutil.rmtree(run, ignore_errors=True)  # that of an interrupted search
    options = [f"--budget={budget}", "--out", run, *(["--exact"] if kind == "exact" else [])]
    tune = [*HOTLAP, "tune", script, *options, "--", *arguments]
    kept_run(folder, f"tune-{kind}", tune, cold=True)  # or it would start from another job's winner
    result = json.loads((run / "result.json").read_text())
    rejected = [row for row in result["variants"] if row["verdict"] == "rejected"]
    lines = [f"- {kind}: {knobs(result['best']['recipe'])}; {result['best']['check']}"]
    return ["--recipe", run], lines + [f"  - rejected {r['name']}: {r['reason']}" for r in rejected]


def given(kind, recipe):
    return ["--set", recipe], [f"- {kind}: `{recipe}` (given, and not checked here)"]


def agreement(folder, variant):
    """With the plain job's results, in the first round."""
    if (folder / "plain.npy").exists():
        ours, plain = (np.load(folder / f"{name}.npy") for name in (variant, "plain"))
        return f"mean cosine {(ours * plain).sum(1).mean():.4f}"
    logs = (folder / f"round-1-{name}.log" for name in (variant, "plain"))
    ours, plain = (re.search(r"^texts (.*)", log.read_text(), re.M)[1].split() for log in logs)
    return f"{sum(map(str.__eq__, ours, plain))} of {len(plain)} texts the same"


def speed_table(folder, runs):
    def over(other, name):
        pairs = zip(runs[other], runs[name], strict=True)
        return interval(spread([theirs["seconds"] / ours["seconds"] for theirs, ours in pairs]))

    rows = [
        [
            VARIANTS[name][0],
            "{:.1f} ({:.1f}–{:.1f})".format(*spread([run["seconds"] for run in own])),
            over("plain", name) if name != "plain" else "",
            over(rival, name) if (rival := VARIANTS[name][1]) else "",
            f"{max(run['peak_bytes'] for run in own) / 2**20:,.0f} MiB",
            agreement(folder, name) if name != "plain" else "",
        ]
        for name, own in runs.items()
    ]
    return table(["", "Seconds", "Over plain", "Over by hand", "Peak memory", "Results"], rows)


def compare(name, args):
    (file, *arguments), folder = CASES[name], args.work / name
    script, by_hand = JOBS / file, JOBS / file.replace(".py", "_by_hand.py")
    folder.mkdir(exist_ok=True)
    if name == "whisper":
        kept_run(folder, "speech", [sys.executable, JOBS / "speech.py", folder])
        arguments.append(f"--data={folder}")
    kept_run(folder, "download", [sys.executable, script, *arguments, "--steps=1"], online=True)
    recipes = {
        kind: given(kind, recipe) if recipe else tuned(folder, kind, script, arguments, args.budget)
        for kind, recipe in (("exact", args.exact), ("approximate", args.approximate))
    }
    starts = {
        "plain": [sys.executable, script],
        "by-hand": [sys.executable, by_hand],
        "by-hand-int8": [sys.executable, by_hand, "--int8"],
        **{kind: [*HOTLAP, "run", script, *words, "--"] for kind, (words, _) in recipes.items()},
    }
    commands = {variant: [*starts[variant], *arguments] for variant in VARIANTS}
    for variant, command in commands.items():
        if variant != "plain":
            kept_run(folder, f"convert-{variant}", [*command, "--steps=1"], online=True)
        if name == "embed":
            command.append(f"--save={folder / variant}.npy")
    text = speed_table(folder, in_turns(folder, commands, args.rounds))
    lines = [line for _, own in recipes.values() for line in own]
    print(f"### {name}", "", text, *lines, "", sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each variant (3)")
    parser.add_argument("--budget", type=positive, default=120, help="for each search (120)")
    for kind in ("exact", "approximate"):
        parser.add_argument(f"--{kind}", metavar="RECIPE", help="in place of that search")
    parser.add_argument("--work", type=Path, help="by default a new folder under runs/")
    args, failed = parser.parse_intermixed_args(), False
    if set(args.jobs) - set(CASES):
        parser.error(f"the jobs are {', '.join(CASES)}")
    args.work = (args.work or Path(time.strftime("runs/bench-inference-%Y%m%d-%H%M%S"))).absolute()
    args.work.mkdir(parents=True, exist_ok=True)
    compile_hotlap()
    say(f"Keeping the runs in {args.work}")
    print(f"{hardware()}. Rounds: {args.rounds}. Medians, with their range.\n", flush=True)
    for name in args.jobs or CASES:
        try:
            compare(name, args)
        except Failed as error:
            say(f"{name} failed: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
