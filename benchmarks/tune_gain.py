"""Run `hotlap tune`, then time what it hands back in plain loops, without hotlap's own timing.

python benchmarks/tune_gain.py train CIFAR10_PY_FOLDER [-- options for tune]
python benchmarks/tune_gain.py infer CIFAR10_PY_FOLDER --weights resnet20.safetensors
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LOOPS = Path(__file__).with_name("loops.py")
ROUNDS = 50


def tune(arguments, run):
    target = ["resnet18", "--batch-size", "64"]
    if arguments.mode == "infer":
        target = ["resnet20-pad", "--mode", "infer", "--batch-size", "1"]
        target += ["--weights", arguments.weights, "--normalize", "imagenet"]
    command = [*target, "--data", arguments.data, "--out", run, *arguments.tune_options]
    command += ["--skip", "pipeline"]  # the plain loops bring their own loader
    subprocess.run([sys.executable, "-m", "hotlap", "tune", *command], check=True)
    return json.loads((run / "result.json").read_text())


def block(process, steps):
    """Seconds a step. The process is suspended in between, so that it can't spin or prefetch."""
    os.killpg(process.pid, signal.SIGCONT)
    print(steps, file=process.stdin, flush=True)
    seconds = float(process.stdout.readline())
    os.killpg(process.pid, signal.SIGSTOP)
    return seconds


def time_in_turns(arguments, run):
    training = arguments.mode == "train"
    kinds = ["plain", "by-hand", "applied"] if training else ["plain", "loaded"]
    paths = [arguments.data, run, *([] if training else [arguments.weights])]
    steps = 4 if training else 300
    processes, times = {}, {kind: [] for kind in kinds}
    try:
        for kind in kinds:
            processes[kind] = subprocess.Popen(
                [sys.executable, LOOPS, arguments.mode, kind, *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                process_group=0,
            )
            block(processes[kind], steps)
        for _ in range(ROUNDS):
            for kind in random.sample(kinds, len(kinds)):
                times[kind].append(block(processes[kind], steps))
    finally:
        for process in processes.values():
            os.killpg(process.pid, signal.SIGKILL)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["train", "infer"])
    parser.add_argument("data", help="the cifar-10-batches-py folder")
    parser.add_argument("--weights", help="for infer: a trained resnet20-pad")
    arguments, rest = parser.parse_known_args()
    arguments.tune_options = [word for word in rest if word != "--"]
    with tempfile.TemporaryDirectory() as scratch:
        result = tune(arguments, Path(scratch, "run"))
        times = time_in_turns(arguments, Path(scratch, "run"))
    print(f"\ntune took {result['elapsed_seconds']:.0f} s of {result['budget_seconds']:.0f} s")
    print(f"recipe {result['best']['recipe']}, reported {result['best']['speedup']}")
    for kind, seconds in times.items():
        ratios = [plain / ours for plain, ours in zip(times["plain"], seconds, strict=True)]
        low, median, high = statistics.quantiles(ratios)
        step = 1000 * statistics.median(seconds)
        print(f"{kind:8} {step:8.2f} ms  {median:.2f}× (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
