"""How many copies of a large model a comparison holds, in memory and in scratch space.

python benchmarks/model_size.py [--mib 240] [--max-gb 10] [adam|sgd|script|infer ...]

The model is a stack of Linear layers. Memory is the peak of what the processes hold beyond their
imports, without mapped files, which the kernel can drop. Linux only.
"""

import argparse
import re
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

import hotlap
from hotlap.processes.launchers import ForkServer
from hotlap.processes.workers import Workers

JOB = """
import torch
from torch import nn

def parts():
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range({layers})))
    for layer in model:  # so that the signal neither dies nor blows up
        nn.init.normal_(layer.weight, std=1 / 32)
    data = [(torch.randn(4, 1024), torch.randint(10, (4,))) for _ in range(8)]
    return model, data, torch.optim.{optimizer}(model.parameters(), lr=1e-7)

def workload():
    import hotlap
    model, data, optimizer = parts()
    return hotlap.Workload(model, data, optimizer=optimizer)

if __name__ == "__main__":
    model, data, optimizer = parts()
    for inputs, target in data * 1000:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()
"""
CASES = ("adam", "sgd", "script", "infer")
LAYER_MIB = 4


def held_bytes(process):
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
    return 0


def measure(case, mib, max_memory, folder):
    file = folder / f"{case}.py"
    file.write_text(
        JOB.format(layers=mib // LAYER_MIB, optimizer="SGD" if case == "sgd" else "Adam")
    )
    runs, samples, done, enter = [], [(0, 0, 0)], threading.Event(), Workers.__enter__

    def sample():
        while not done.wait(0.05):
            with suppress(IndexError, OSError, psutil.Error):
                run = runs[0]
                assert isinstance(run.launcher, ForkServer)
                imports = held_bytes(run.launcher._process)
                each = [max(held_bytes(worker) - imports, 0) for worker in list(run.live)]
                files = sum(path.lstat().st_size for path in run.scratch.rglob("*"))
                samples.append((max(each, default=0), sum(each), files))

    Workers.__enter__ = lambda run: runs.append(run) or enter(run)
    threading.Thread(target=sample, daemon=True).start()
    try:
        result = hotlap.compare(
            str(file) if case == "script" else f"{file}:workload",
            "threads=2",
            recipe="threads=1",
            mode="infer" if case == "infer" else "train",
            pairs=1,
            max_memory=max_memory,
            progress=False,
        )
    finally:
        done.set()
        Workers.__enter__ = enter
    return [max(column) / mib / 2**20 for column in zip(*samples, strict=True)], result.variants[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--mib", type=int, default=240)
    parser.add_argument("--max-gb", type=float)
    given = parser.parse_args()
    print(f"{'copies in':10}{'one worker':>12}{'all workers':>13}{'scratch':>9}{'seconds':>9}")
    for case in given.cases:
        began, cap = time.monotonic(), given.max_gb and int(given.max_gb * 1e9)
        with tempfile.TemporaryDirectory() as folder:
            (one, together, scratch), row = measure(case, given.mib, cap, Path(folder))
        figures = f"{one:12.1f}{together:13.1f}{scratch:9.1f}{time.monotonic() - began:9.0f}"
        print(f"{case:10}{figures}   {row.check if row.speedup else row.reason}", flush=True)


if __name__ == "__main__":
    main()
