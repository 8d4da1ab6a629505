"""What profiling costs on ResNet-20 inference at batch 1, where operators are smallest.

`make bench` runs it, where flops-profiler is installed.

This drives hotlap's internal passes directly, so that each can take turns with a bare loop.
"""

import cProfile
import random
import statistics
from pathlib import Path

import torch
from flops_profiler.profiler import FlopsProfiler

import hotlap
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.layer_times import LayerTimes
from hotlap.profiling.sites import find_sites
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

    def under_cprofile():
        with cProfile.Profile():
            return runner.advance(STEPS, phases=False).seconds

    def under_flops_profiler():
        profiler = FlopsProfiler(runner.model)
        profiler.start_profile()
        seconds = runner.advance(STEPS, phases=False).seconds
        profiler.end_profile()
        return seconds

    passes = {
        "uninstrumented": lambda: runner.advance(STEPS, phases=False).seconds,
        "hotlap, timing the phases": lambda: runner.advance(STEPS, phases=True).seconds,
        "hotlap's layer pass": layer_pass,
        "torch.profiler, with default settings": under_torch_profiler,
        "cProfile": under_cprofile,
        "flops-profiler": under_flops_profiler,
    }
    times = {name: [] for name in passes}
    for _ in range(ROUNDS):
        for name in random.sample(list(passes), len(passes)):
            runner.advance(2)  # each starts warm, whatever bookkeeping came before
            times[name].append(passes[name]())
    plain = times.pop("uninstrumented")
    print(f"| | Against a step of {1000 * statistics.median(plain) / STEPS:.1f} ms |\n|---|---|")
    times["hotlap's own times of all layers and loading, added up"] = attributed
    for name, seconds in times.items():
        ratios = sorted(ours / theirs - 1 for ours, theirs in zip(seconds, plain, strict=True))
        middle, reach = ROUNDS // 2, round(0.98 * ROUNDS**0.5)  # the median's 95% interval
        low, median, high = (ratios[middle + shift] for shift in (-reach, 0, reach))
        print(f"| {name} | {median:+.1%} ({low:+.1%} to {high:+.1%}) |")


if __name__ == "__main__":
    main()
