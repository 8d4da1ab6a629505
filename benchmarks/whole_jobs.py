"""Whole jobs, timed from outside: plain, fixed by hand, and under `hotlap run`.

make bench DATA=FOLDER [OPTIONS="JOB..."], or python benchmarks/whole_jobs.py [JOB...]

Each finished search and run is kept in --work, with its output, so naming that folder again goes
on after an interruption. It downloads the jobs' models from Hugging Face if need be.
The image jobs need --data: a folder with cifar-10-batches-py and tiny-imagenet-200.
The speech of `whisper` is made by espeak-ng.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

import job_tables
from job_cases import CASES, HEADLINE
from outside import (
    HOTLAP,
    JOBS,
    Failed,
    compile_hotlap,
    hardware,
    in_turns,
    kept_run,
    positive,
    say,
)
from recording import kept, knobs, publish

PROJECT = Path(__file__).resolve().parent.parent


def prepare(job, folder, data):
    """Make its data and download its model. Returns the arguments that name the data."""
    named = []
    if job.images:
        kept_run(folder, "photos", [sys.executable, JOBS / "images.py", data])
        named = [f"--data={data}"]
    elif job.script == "transcribe.py":
        kept_run(folder, "speech", [sys.executable, JOBS / "speech.py", folder])
        named = [f"--data={folder}"]
    briefly = [*named, *job.shortened(1), *(["--epochs=1"] if job.images else [])]
    kept_run(folder, "download", job.commands([], briefly)["plain"], online=True)
    return named


def recipe_for(job, folder, arguments, args):
    """The words for `hotlap run`, the recipe as Markdown, and tune's estimates by variant."""
    if args.set:
        return ["--set", args.set], f"`{args.set}` (given, not tuned)", {}
    run = folder / "tuned"
    if args.recipes:
        run = args.recipes.absolute() / folder.name / "tuned"
    else:
        if not (folder / "tune.json").exists():
            shutil.rmtree(run, ignore_errors=True)  # that of an interrupted search
        tune = [*HOTLAP, "tune", JOBS / job.script, *([] if args.int8 else ["--exact"])]
        tune += [f"--budget={args.budget}", "--out", run, "--", *job.arguments, *arguments]
        kept_run(folder, "tune", tune, cold=True)  # or it would start from another job's winner
    result = json.loads((run / "result.json").read_text())
    jobs = {"plain": result["baseline"].get("whole_job"), "hotlap": result["best"].get("whole_job")}
    estimates = {name: job["seconds"] for name, job in jobs.items() if job}
    return ["--recipe", run], knobs(result["best"]["recipe"]), estimates


def compare_losses(job, folder, recipe, data, steps):
    variants = job.commands(recipe, [*(data or ["--dropout=0"]), *job.shortened(steps)])
    runs = {name: kept_run(folder, f"losses-{steps}-{name}", c) for name, c in variants.items()}
    text, agree = job_tables.losses(runs)
    print(f"### {job.title}\n\n{text}", flush=True)
    if not agree:
        raise Failed("the losses differ")


def time_variants(job, folder, recipe, arguments, args):
    variants = job.commands(recipe, arguments, args.int8)
    for name, command in variants.items():
        if not job.trains and name != "plain":  # so that it has converted its model
            kept_run(folder, f"convert-{name}", [*command, "--steps=1"], online=True)
        if job.script == "embed.py":
            command.append(f"--save={folder / name}.npy")
    return in_turns(folder, variants, args.rounds)


def measured(name, args):
    job, folder = CASES[name], args.work / name
    folder.mkdir(exist_ok=True)
    data = prepare(job, folder, args.data)
    arguments = [*data, *(job.shortened(args.steps) if args.steps else [])]
    recipe, shown, estimates = recipe_for(job, folder, arguments, args)
    if args.losses:
        return compare_losses(job, folder, recipe, data, args.loss_steps)
    runs = time_variants(job, folder, recipe, arguments, args)
    return job_tables.Measured(job, folder, shown, estimates, runs)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add, recipes = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("jobs", nargs="*", help=f"of {', '.join(CASES)}; by default the first {len(HEADLINE)}")
    add("--rounds", type=positive, default=2, help="runs of each variant (2)")
    add("--budget", type=positive, default=150, help="seconds for each search (150)")
    add("--steps", type=positive, help="for each job, in place of its own number")
    add("--int8", action="store_true", help="inference only: no --exact, and int8 by hand")
    add("--losses", action="store_true", help="don't time: compare the losses, with dropout off")
    add("--loss-steps", type=positive, default=5, help="for --losses (5)")
    recipes("--recipes", type=Path, metavar="WORK", help="take those of an earlier run's folder")
    recipes("--set", metavar="RECIPE", help="run hotlap with this recipe, and don't search")
    add("--data", type=Path, help="for the image jobs, which are left out without it")
    add("--work", type=Path, help="by default a new folder under runs/")
    add("--publish", action="store_true", help="write the tables into the README and the docs")
    args = parser.parse_intermixed_args()
    if set(args.jobs) - set(CASES):
        parser.error(f"the jobs are {', '.join(CASES)}")
    if not args.data and any(CASES[name].images for name in args.jobs):
        parser.error("the image jobs need --data")
    args.data = args.data and args.data.absolute()
    args.jobs = [name for name in args.jobs or HEADLINE if args.data or not CASES[name].images]
    if args.losses:
        args.jobs = [name for name in args.jobs if CASES[name].trains and not CASES[name].augments]
    if args.int8:
        args.jobs = [name for name in args.jobs if not CASES[name].trains]
    for name in args.jobs if args.recipes else []:
        if not (args.recipes / name / "tune.json").exists():
            parser.error(f"{args.recipes} has no finished search for {name}")
    args.work = (args.work or Path(time.strftime("runs/bench-%Y%m%d-%H%M%S"))).absolute()
    args.work.mkdir(parents=True, exist_ok=True)
    args.hardware = hardware()
    names = "hardware", "budget", "steps", "recipes", "set", "int8"
    settings = {name: str(getattr(args, name)) for name in names}
    if (earlier := kept(args.work / "settings.json", settings.copy)) != settings:
        parser.error(f"{args.work} was measured with other settings: {earlier}")
    return args


def main():
    args, jobs, failed = parse(), [], False
    compile_hotlap()
    say(f"Keeping the runs in {args.work}")
    for name in args.jobs:
        try:
            jobs.append(measured(name, args))
        except Failed as error:
            say(f"{name} failed: {error}")
            failed = True
    if jobs and not args.losses:
        method = f"{args.hardware}. Rounds: {args.rounds}. Each search has {args.budget} s."
        details = f"{method}\n\n{job_tables.details(jobs)}"
        print(details)
        if args.publish and not failed:
            publish(PROJECT / "README.md", "whole jobs", job_tables.headline(jobs))
            publish(PROJECT / "docs" / "benchmarks.md", "whole jobs", details)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
