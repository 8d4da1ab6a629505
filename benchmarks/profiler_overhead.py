"""What profiling costs on ResNet-20 inference at batch 1, where operators are smallest.

python benchmarks/profiler_overhead.py

This drives hotlap's internal passes directly, so that each can take turns with a bare loop.
"""

import random
import statistics
import time
from pathlib import Path

import torch

import hotlap
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.layer_times import LayerTimes
from hotlap.profiling.recorder import find_sites
from hotlap.runners.runner import Runner

ROUNDS, STEPS = 300, 10


def main():
    workload = hotlap.load_workload("resnet20", mode="infer", batch_size=1, device="cpu")
    runner = Runner(workload, {}, "infer", Path())
    layers = LayerTimes(runner, find_sites(runner), CallTree("infer"))
    attributed = []

    def layer_pass():
        before = layers.means().sum() * layers.steps if layers.steps else 0.0
        steps = layers.run(STEPS)
        layers.keep()
        attributed.append(layers.means().sum() * layers.steps - before + steps.waited)
        return steps.seconds

    def under_torch_profiler():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            return runner.advance(STEPS, phases=False).seconds

    passes = {
        "uninstrumented": lambda: runner.advance(STEPS, phases=False).seconds,
        "phases": lambda: runner.advance(STEPS, phases=True).seconds,
        "layers": layer_pass,
        "torch.profiler": under_torch_profiler,
    }
    times = {name: [] for name in passes}
    for _ in range(ROUNDS):
        for name in random.sample(list(passes), len(passes)):
            runner.advance(2)  # each starts warm, whatever bookkeeping came before
            times[name].append(passes[name]())
    plain = times.pop("uninstrumented")
    print(f"uninstrumented step: {1000 * statistics.median(plain) / STEPS:.2f} ms")
    for name, seconds in {**times, "own times + loading": attributed}.items():
        ratios = sorted(ours / theirs - 1 for ours, theirs in zip(seconds, plain, strict=True))
        middle, reach = ROUNDS // 2, round(0.98 * ROUNDS**0.5)  # the median's 95% interval
        low, median, high = (ratios[middle + shift] for shift in (-reach, 0, reach))
        print(f"{name:20} {median:+.1%} ({low:+.1%} to {high:+.1%})")


def scaling():
    for count in (1_000, 10_000):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))
        start = time.perf_counter()
        hotlap.profile(hotlap.Workload(model, torch.ones(2, 4)), steps=5, progress=False)
        print(
            f"profile of {count:,} modules, 5 training steps: {time.perf_counter() - start:.0f} s"
        )


if __name__ == "__main__":
    main()
    scaling()
