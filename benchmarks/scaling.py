"""Time and peak memory at a usual size and at ten times that, on tiny models.

python benchmarks/scaling.py [variants|pairs|layers|steps ...]

Time runs from the first worker to the last file. Memory is the peak, over this process and all its
descendants, of what they hold beyond their imports (PSS: shared pages count once). Linux only.
"""

import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import psutil
import torch
from torch import nn

import hotlap
import hotlap.api  # once, before forking
from hotlap.processes.launchers import ForkServer

USUAL = {"variants": 2, "pairs": 1, "layers": 500, "steps": 1000}
SAMPLING_SECONDS = 0.5


def workload(layers=4):
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(layers // 2))
    return hotlap.Workload(nn.Sequential(*blocks), torch.randn(2, 4))


def job(what, size, out):
    options = {"mode": "infer", "recipe": "threads=1", "out": out, "progress": False}
    if what == "variants":
        hotlap.compare(workload(), ["threads=1"] * size, pairs=1, **options)
    elif what == "pairs":
        hotlap.compare(workload(), "threads=1", pairs=size, budget=3600, **options)
    elif what == "layers":
        hotlap.profile(workload(size), steps=10, **options)
    else:
        hotlap.profile(workload(), steps=size, **options)


def held_bytes():
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(what, size):
    first, samples, done, start = [], [], threading.Event(), ForkServer.start

    def noting_the_first(server, channel):
        first[:] = first or [held_bytes(), time.monotonic()]
        return start(server, channel)

    def sample():
        while not done.wait(SAMPLING_SECONDS):
            samples.append(held_bytes())

    ForkServer.start = noting_the_first
    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as out:
        job(what, size, out)
    done.set()
    return time.monotonic() - first[1], max(samples) - first[0]


def main():
    print(f"{'':9}{'size':>7}{'seconds':>9}{'MiB':>7}")
    for what in sys.argv[1:] or USUAL:
        found = []
        for size in (USUAL[what], 10 * USUAL[what]):
            # A fresh process, so that one job's memory is not another's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                found.append(pool.submit(measure, what, size).result())
            seconds, held = found[-1]
            growth = (
                f"   {seconds / found[0][0]:.1f}× the time, {held / found[0][1]:.1f}× the memory"
            )
            row = f"{what:9}{size:7,}{seconds:9.1f}{held / 2**20:7.0f}"
            print(row + (growth if found[1:] else ""), flush=True)


if __name__ == "__main__":
    main()
