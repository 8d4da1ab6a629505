"""One case from start to end: tune it, then time the result beside its rivals."""

import json
import subprocess
import sys
import timeit
from contextlib import ExitStack
from pathlib import Path

import torch
from rivals import ENGINES, TRAINING_BY_HAND
from torch.utils.flop_counter import FlopCounterMode
from turns import Loop, take_turns

RIVALS, WINNERS = (Path(__file__).with_name(name) for name in ("rivals.py", "winners.py"))


def hotlap(case, *words):
    command = [sys.executable, "-m", "hotlap", *map(str, words)]
    done = subprocess.run(command, env=case.environment(), capture_output=True, text=True)
    with Path(case.folder, "log.txt").open("a") as log:
        log.write(done.stderr + done.stdout)
    if done.returncode:
        raise RuntimeError(done.stderr)


def tune(case, name, *words):
    run = Path(case.folder, name)
    hotlap(case, "tune", *words, "--out", run)
    result = json.loads((run / "result.json").read_text())
    return {
        "recipe": result["best"]["recipe"],
        "reported": result["best"]["speedup"],
    }


def builtin(case):
    return (
        case.name,
        "--data",
        case.data,
        "--batch-size",
        case.batch_size,
        "--image-size",
        case.side,
    )


def train_briefly(case):
    """One epoch, and for ConvNeXt on 1,024 images."""
    run = Path(case.folder, "run")
    short = ["--subset", 1024, "--lr", 0.0003] if case.side > 32 else []
    recipe = "channels_last=on,fused_optimizer=on,dead_taps=on,allocator=on"
    options = ["--schedule", "onecycle", "--set", recipe, "--out", run]
    hotlap(case, "train", *builtin(case), *short, *options)
    return str(run / "model.safetensors")


def training(case, budget, peers):
    tuned = tune(case, "exact", *builtin(case), "--exact", "--budget", budget)
    with ExitStack() as stack:

        def start(*command):
            return stack.enter_context(Loop(command, case.environment()))

        loops = {"autotune": start(peers, RIVALS, "autotune", budget)}
        loops["autotune"].wait_until_ready()  # its search has the machine to itself
        for name in ("usual", *TRAINING_BY_HAND):
            loops[name] = start(sys.executable, RIVALS, "train", name)
        loops["baseline"] = start(sys.executable, WINNERS, "train", "baseline")
        loops["exact"] = start(sys.executable, WINNERS, "train", f"{case.folder}/exact")
        return _facts(case, "train", {"exact": tuned}, take_turns(loops))


def inference(case, budget):
    target = [f"{WINNERS}:inference", "--mode", "infer", "--budget", budget]
    tuned = {"exact": tune(case, "exact", *target, "--exact"), "any": tune(case, "any", *target)}
    export = [sys.executable, RIVALS, "export"]
    subprocess.run(export, env=case.environment(), check=True, capture_output=True)
    names = ["eager", *ENGINES, *(f"{engine} int8" for engine in ENGINES)]
    commands = {name: (RIVALS, "infer", name) for name in names}
    commands |= {name: (WINNERS, "infer", f"{case.folder}/{name}") for name in tuned}
    with ExitStack() as stack:
        loops = {
            name: stack.enter_context(Loop([sys.executable, *command], case.environment()))
            for name, command in commands.items()
        }
        return _facts(case, "infer", tuned, take_turns(loops))


def flops(case, mode):
    """Backward counts as twice forward: torch's counter is wrong for a grouped convolution's."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        case.model().eval()(torch.zeros(1, 3, case.side, case.side))
    return counter.get_total_flops() * case.batch_size * (3 if mode == "train" else 1)


def _facts(case, mode, tuned, loops):
    return {
        "name": case.name,
        "batch_size": case.batch_size,
        "flops": flops(case, mode),
        "tuned": tuned,
        "loops": loops,
    }


def peak_flops():
    """The best rate of a large fp32 product in three libraries, as MKL's is low on AMD."""
    matrix, times = torch.ones(1536, 1536), []
    array, for_onednn = matrix.numpy(), matrix.to_mkldnn()
    for product in (
        lambda: torch.mm(matrix, matrix),
        lambda: torch.nn.functional.linear(for_onednn, for_onednn),
        lambda: array @ array,
    ):
        times += timeit.repeat(product, number=1, repeat=30)
    return 2 * len(matrix) ** 3 / min(times)
