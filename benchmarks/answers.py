"""How soon `tune` answers from a cold start, and what its recipe does to the whole job.

python benchmarks/answers.py [NAME...]

Times are taken from outside. It downloads MiniLM and ResNet-18 from Hugging Face if need be.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from outside import HOTLAP, JOBS, cold_caches
from race.turns import Loop, take_turns

# Each with its budget and its target.
CASES = {
    "resnet20-train": (40, ["resnet20", "--batch-size", "32"]),
    "resnet20-infer": (40, ["resnet20", "--mode", "infer", "--batch-size", "1"]),
    "finetune": (60, [JOBS / "finetune.py"]),
    "embed": (120, [JOBS / "embed.py"]),
    "classify": (75, [JOBS / "classify.py", "--exact"]),
    "classify-workload": (75, [f"{JOBS}/classify_in_turns.py:workload", "--mode=infer", "--exact"]),
}


def timed(command, environment):
    """Its seconds in all, and until it first gave a provisional gain."""
    began, first = time.monotonic(), None
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **output) as process:
        for line in process.stdout:
            print(line, end="", file=sys.stderr)
            if first is None and "Provisional:" in line:
                first = time.monotonic() - began
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.monotonic() - began, first


def row(name, folder):
    (budget, target), environment, run = CASES[name], cold_caches(folder), folder / "run"
    total, first = timed(
        [*HOTLAP, "tune", *target, f"--budget={budget}", "--out", run], environment
    )
    result = json.loads((run / "result.json").read_text())
    best, whole = result["best"], ""
    gain = (
        "{value:.2f}× ({low:.2f}–{high:.2f})".format(**best["speedup"]) if best["speedup"] else ""
    )
    if result["job"]["script"]:
        commands = [sys.executable, target[0]], [*HOTLAP, "run", target[0], "--recipe", run]
        whole = " → ".join(f"{timed(command, environment)[0]:.0f} s" for command in commands)
    moments = f"{budget} s | {f'{first:.0f} s' if first else 'none'} | {total:.0f} s"
    step = f"{1000 * result['baseline']['seconds']:.0f} ms"
    return (
        f"| {name} | {step} | {moments} | {gain or best['verdict']} | {whole} | `{best['name']}` |"
    )


def script_over_workload(work):
    loop, script = JOBS / "classify_in_turns.py", work / "classify"
    under_run = [*HOTLAP, "run", loop, "--recipe", script / "run"]
    loaded = [sys.executable, loop, work / "classify-workload" / "run"]
    with Loop(under_run, cold_caches(script)) as ours, Loop(loaded, cold_caches(script)) as theirs:
        found = take_turns({"script": ours, "workload": theirs})
    pairs = zip(found["workload"]["seconds"], found["script"]["seconds"], strict=True)
    return geometric_mean(workload / script for workload, script in pairs)


def main():
    names = sys.argv[1:] or list(CASES)
    print("| Job | Step | Budget | First gain | End | Confirmed | Whole job | Recipe |")
    print("|---|--:|--:|--:|--:|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        for name in names:
            print(row(name, Path(work, name)), flush=True)
        if {"classify", "classify-workload"} <= set(names):
            ratio = script_over_workload(Path(work))
            print(f"\nThe script runs at {ratio:.2f}× the workload's speed.")


if __name__ == "__main__":
    main()
