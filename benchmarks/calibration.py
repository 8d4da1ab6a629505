"""How often `compare --against --fail-above 5%` is right, where the true answer is known.

python benchmarks/calibration.py [--pairs 5]
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

import hotlap

# Keeps one core busy, and then rests, each for up to 3 s.
NEIGHBOUR = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.2, 3)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0.2, 3))
"""


class Slowed(nn.Module):
    """Takes `share` longer than the model does, however fast the machine is at that moment."""

    def __init__(self, model: nn.Module, share: float) -> None:
        super().__init__()
        self.model, self.share = model, share

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        began = time.perf_counter()
        output = self.model(x)
        end = began + (1 + self.share) * (time.perf_counter() - began)
        while time.perf_counter() < end:
            pass
        return output


def workload(share: float) -> hotlap.Workload:
    model = hotlap.load_workload("resnet20", mode="infer").model
    return hotlap.Workload(Slowed(model, share), torch.randn(1, 3, 32, 32))


@contextmanager
def neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    options = {"mode": "infer", "pairs": parser.parse_args().pairs, "progress": False}
    print(
        "| The new code | Tries | `faster` | `slower` | The gate tripped |\n|---|---|---|---|---|"
    )
    for name, old, new, tries, beside in (
        ("Identical, idle", 0.0, 0.0, 20, nullcontext),
        ("Identical, with a neighbour that comes and goes", 0.0, 0.0, 20, neighbour),
        ("1.10× as fast, idle", 0.1, 0.0, 10, nullcontext),
        ("20% slower, idle", 0.0, 0.2, 5, nullcontext),
    ):
        count = Counter()
        with beside():
            for _ in range(tries):
                result = hotlap.compare(
                    workload(old), against=workload(new), fail_above=0.05, **options
                )
                (row,) = result.variants
                count.update({row.verdict: 1, "tripped": result.gate.tripped})
                print(f"{name}: {row.verdict}, {row.speedup}", file=sys.stderr, flush=True)
        figures = " | ".join(str(count[key]) for key in ("faster", "slower", "tripped"))
        print(f"| {name} | {tries} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
