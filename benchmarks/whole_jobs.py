"""Whole jobs, timed from outside: plain, fixed by hand, and under `hotlap run`.

make bench-jobs OPTIONS="classifier small-gpt", or python benchmarks/whole_jobs.py [JOB...]

Each finished search and run is kept in --work, with its output, so naming that folder again goes
on after an interruption. It downloads the jobs' models from Hugging Face if need be.
The image jobs need --data: a folder with cifar-10-batches-py and tiny-imagenet-200.
"""

import argparse
import compileall
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from statistics import median

import psutil
from answers import HOTLAP, JOBS, cold_caches
from recording import interval, kept, knobs, table


@dataclass(frozen=True)
class Job:
    """A text job takes --steps, and --dropout if it trains. One that trains prints a mean loss."""

    script: str
    by_hand: str | None = None
    arguments: tuple[str, ...] = ()
    trains: bool = True
    # An image job takes --data, --epochs and --samples instead. This is its batch size.
    images: int | None = None
    # Then hotlap and the version by hand may draw other random numbers, and losses differ.
    augments: bool = False

    def shortened(self, steps):
        """An image job keeps its epochs, and gets this many steps in each."""
        return [f"--samples={steps * self.images}" if self.images else f"--steps={steps}"]


def cifar(depth, samples):
    arguments = f"--depth={depth}", f"--samples={samples}"
    return Job("cifar_resnet.py", "cifar_resnet_by_hand.py", arguments, images=128, augments=True)


CASES = {
    "classifier": Job("classifier.py", "classifier_by_hand.py"),
    "trainer": Job("finetune.py", "finetune_by_hand.py"),
    "classifier-longest": Job("classifier.py", arguments=("--padding=longest", "--steps=56")),
    "causal-lm": Job("causal_lm.py", "causal_lm_by_hand.py"),
    "masked-lm": Job("masked_lm.py", "masked_lm_by_hand.py"),
    "seq2seq": Job("seq2seq.py", "seq2seq_by_hand.py"),
    "small-gpt": Job("small_gpt.py", "small_gpt_by_hand.py"),
    "frozen-head": Job("frozen_head.py", "frozen_head_by_hand.py", images=16),
    "photos-cnn": Job("photos_cnn.py", "photos_cnn_by_hand.py", images=32, augments=True),
    "head-only": Job("head_only.py", "head_only_by_hand.py", images=16, augments=True),
    "cifar-resnet20": cifar(20, 9984),
    "cifar-resnet18": cifar(18, 9984),
    "cifar-resnet50": cifar(50, 3584),
}
TITLES = {"plain": "Plain", "by-hand": "By hand", "hotlap": "hotlap"}
LOSS_TOLERANCE = 1e-4  # relative, for sums that are taken in another order
SECONDS_BETWEEN_LOOKS = 0.5
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Failed(Exception):
    pass


def say(text):
    print(text, file=sys.stderr, flush=True)


def cached_bytes(pid):
    """hotlap's cache is in files in memory, which count for no process's resident size."""
    links = (each for each in Path(f"/proc/{pid}/fd").glob("*") if each.is_symlink())
    files = (each.stat() for each in links if "memfd:hotlap" in str(each.readlink()))
    # One that is mapped is open twice.
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


def watch_memory(pid, ended, sizes, caches):
    """What the process holds, with what its children (loaders, compilers) hold alone."""
    while not ended.wait(SECONDS_BETWEEN_LOOKS):
        with suppress(psutil.Error, OSError):
            root = psutil.Process(pid)
            children = sum(each.memory_full_info().uss for each in root.children(recursive=True))
            caches.append(cached_bytes(pid))
            sizes.append(root.memory_info().rss + children + caches[-1])


def measure(command, log, online=False, cold=False):
    """One run's seconds, peak resident bytes, and the loss that it printed, if any."""
    command, ended, sizes, caches = list(map(str, command)), threading.Event(), [], [0]
    environment = cold_caches(log.parent / "caches") if cold else dict(os.environ)
    environment |= {} if online else {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        began = time.monotonic()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        threading.Thread(target=watch_memory, args=(process.pid, ended, sizes, caches)).start()
        try:
            _, status, usage = os.wait4(process.pid, 0)  # its peak misses nothing between looks
        except BaseException:
            process.terminate()
            raise
        finally:
            ended.set()
        seconds = time.monotonic() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise Failed(f"exit code {process.returncode}, see {log}")
    loss = re.search(r"mean loss (\S+)", log.read_text(errors="replace"))
    return {
        "command": command,
        "seconds": seconds,
        "peak_bytes": max([usage.ru_maxrss * _MAXRSS_BYTES, *sizes]),
        "cache_bytes": max(caches),
        "loss": float(loss[1]) if loss else None,
    }


def kept_run(folder, name, command, **options):
    def afresh():
        say(f"{folder.name}: {name}")
        return measure(command, folder / f"{name}.log", **options)

    return kept(folder / f"{name}.json", afresh)


def commands(job, recipe, arguments):
    """Each variant's command. `recipe` is the words that give `hotlap run` its recipe."""
    script, arguments = JOBS / job.script, [*job.arguments, *arguments]
    found = {"plain": [sys.executable, script, *arguments]}
    if job.by_hand:
        found["by-hand"] = [sys.executable, JOBS / job.by_hand, *arguments]
    return found | {"hotlap": [*HOTLAP, "run", script, *recipe, "--", *arguments]}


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
        tune = [*HOTLAP, "tune", JOBS / job.script, "--exact", f"--budget={args.budget}"]
        tune += ["--out", run, "--", *job.arguments, *arguments]
        kept_run(folder, "tune", tune, cold=True)  # or it would start from another job's winner
    result = json.loads((run / "result.json").read_text())
    jobs = {"plain": result["baseline"].get("whole_job"), "hotlap": result["best"].get("whole_job")}
    estimates = {name: job["seconds"] for name, job in jobs.items() if job}
    return ["--recipe", run], knobs(result["best"]["recipe"]), estimates


def in_turns(folder, variants, rounds):
    """Each variant's runs. Every round starts with another, so that none is always first."""
    names, runs = list(variants), {name: [] for name in variants}
    for done in range(rounds):
        first = done % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(kept_run(folder, f"round-{done + 1}-{name}", variants[name]))
    return runs


def spread(values):
    return median(values), min(values), max(values)


def speed_table(runs, estimates):
    def estimate(name):
        if name not in estimates:
            return ""
        error = estimates[name] / median(run["seconds"] for run in runs[name]) - 1
        return f"{estimates[name]:.1f} ({error:+.0%})"

    def over(other, name):
        if other == name or other not in runs:
            return ""
        pairs = zip(runs[other], runs[name], strict=True)
        return interval(spread([theirs["seconds"] / ours["seconds"] for theirs, ours in pairs]))

    rows = []
    for name, own in runs.items():
        losses = dict.fromkeys(f"{run['loss']:.4f}" for run in own if run["loss"] is not None)
        rows.append(
            [
                TITLES[name],
                "{:.1f} ({:.1f}–{:.1f})".format(*spread([run["seconds"] for run in own])),
                estimate(name),
                over("plain", name),
                over("by-hand", name) if name == "hotlap" else "",
                f"{max(run['peak_bytes'] for run in own) / 2**20:,.0f} MiB",
                ", ".join(losses),
            ]
        )
    header = ["", "Seconds", "tune's estimate", "Over plain", "Over by hand", "Peak memory"]
    return table([*header, "Mean loss"], rows)


def loss_table(losses):
    """The table, and whether all agree with the plain job."""
    gaps = {name: abs(loss / losses["plain"] - 1) for name, loss in losses.items()}
    agrees = {name: gap <= LOSS_TOLERANCE for name, gap in gaps.items()}
    rows = [
        [TITLES[name], f"{loss:.6f}", f"{gaps[name]:.0e}", "yes" if agrees[name] else "**no**"]
        for name, loss in losses.items()
    ]
    header = ["", "Mean loss", "Relative difference", f"Within {LOSS_TOLERANCE:.0e}"]
    return table(header, rows), all(agrees.values())


def compare(name, args):
    """Measure one job and print its table."""
    job, folder = CASES[name], args.work / name
    folder.mkdir(exist_ok=True)
    data = [f"--data={args.data}"] if job.images else []
    if job.images:
        kept_run(folder, "photos", [sys.executable, JOBS / "images.py", args.data])
    briefly = [*data, *job.shortened(1), *(["--epochs=1"] if job.images else [])]
    kept_run(folder, "download", commands(job, [], briefly)["plain"], online=True)
    arguments = [*data, *(job.shortened(args.steps) if args.steps else [])]
    recipe, shown, estimates = recipe_for(job, folder, arguments, args)
    if args.losses:
        variants = commands(
            job, recipe, [*(data or ["--dropout=0"]), *job.shortened(args.loss_steps)]
        )
        losses = {
            variant: kept_run(folder, f"losses-{args.loss_steps}-{variant}", command)["loss"]
            for variant, command in variants.items()
        }
        text, agree = loss_table(losses)
    else:
        runs = in_turns(folder, commands(job, recipe, arguments), args.rounds)
        text, agree = speed_table(runs, estimates), True
    print(f"### {name}\n\nRecipe: {shown}\n\n{text}", flush=True)
    if not agree:
        raise Failed("the losses differ")


def _describe_hardware():
    import torch

    from hotlap.machine.environment import describe_environment

    found = describe_environment(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    gpu = "" if found.device == "cpu" else f"{found.device_name}; "
    return (
        f"{gpu}{found.cpu}, {found.cores} cores, {found.memory_bytes / 2**30:.0f} GiB; "
        f"Python {found.python}, torch {found.packages['torch']}, "
        f"transformers {metadata.version('transformers')}"
    )


def hardware():
    """Asked in another process: a job's peak memory starts from that of its parent."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(_describe_hardware).result()


def compile_hotlap():
    """As pip does when it installs a wheel. A checkout's source might be compiled at every run."""
    compileall.compile_dir(Path(util.find_spec("hotlap").origin).parent, quiet=1)


def positive(word):
    if int(word) < 1:
        raise ValueError(word)
    return int(word)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add, recipes = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("jobs", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    add("--rounds", type=positive, default=3, help="runs of each variant (3)")
    add("--budget", type=positive, default=120, help="seconds for each search (120)")
    add("--steps", type=positive, help="for each job, in place of its own number")
    add("--losses", action="store_true", help="don't time: compare the losses, with dropout off")
    add("--loss-steps", type=positive, default=5, help="for --losses (5)")
    recipes("--recipes", type=Path, metavar="WORK", help="take those of an earlier run's folder")
    recipes("--set", metavar="RECIPE", help="run hotlap with this recipe, and don't search")
    add("--data", type=Path, help="for the image jobs, which are left out without it")
    add("--work", type=Path, help="by default a new folder under runs/")
    args = parser.parse_intermixed_args()
    if set(args.jobs) - set(CASES):
        parser.error(f"the jobs are {', '.join(CASES)}")
    if not args.data and any(CASES[name].images for name in args.jobs):
        parser.error("the image jobs need --data")
    args.data = args.data and args.data.absolute()
    args.jobs = [name for name in args.jobs or CASES if args.data or not CASES[name].images]
    if args.losses:
        args.jobs = [name for name in args.jobs if CASES[name].trains and not CASES[name].augments]
    for name in args.jobs if args.recipes else []:
        if not (args.recipes / name / "tune.json").exists():
            parser.error(f"{args.recipes} has no finished search for {name}")
    args.work = (args.work or Path(time.strftime("runs/bench-jobs-%Y%m%d-%H%M%S"))).absolute()
    args.work.mkdir(parents=True, exist_ok=True)
    args.hardware = hardware()
    names = "hardware", "budget", "steps", "recipes", "set"
    settings = {name: str(getattr(args, name)) for name in names}
    if (earlier := kept(args.work / "settings.json", settings.copy)) != settings:
        parser.error(f"{args.work} was measured with other settings: {earlier}")
    return args


def main():
    args, failed = parse(), False
    compile_hotlap()
    say(f"Keeping the runs in {args.work}")
    if args.losses:
        method = f"Each loss is the mean of {args.loss_steps} steps with dropout off."
    else:
        method = f"Rounds: {args.rounds}. Times and ratios are medians, with their range."
    print(f"{args.hardware}. {method}\n", flush=True)
    for name in args.jobs:
        try:
            compare(name, args)
        except Failed as error:
            say(f"{name} failed: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
