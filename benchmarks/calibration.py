"""How often `compare --against --fail-above 5%` is right, where the true answer is known.

python benchmarks/calibration.py identical|planted|idle-knobs [--pairs 5]
"""

import argparse
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from statistics import geometric_mean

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


class Repeated(nn.Module):
    """More of the same work, so that the true ratio is known."""

    def __init__(self, model: nn.Module, passes: int) -> None:
        super().__init__()
        self.model, self.passes = model, passes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.passes):
            output = self.model(x)
        return output


def workload(passes: int) -> hotlap.Workload:
    model = hotlap.load_workload("resnet20", mode="infer").model
    return hotlap.Workload(Repeated(model, passes), torch.randn(1, 3, 32, 32))


@contextmanager
def neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as process:
        try:
            yield
        finally:
            process.kill()


# The name, the old and the new code's passes, the tries, and what runs beside them.
CASES = {
    "identical": [
        ("Identical, idle", 1, 1, 20, nullcontext),
        ("Identical, with a neighbour that comes and goes", 1, 1, 20, neighbour),
    ],
    "planted": [
        ("1.10× as fast, idle", 11, 10, 10, nullcontext),
        ("20% slower (0.83×), idle", 10, 12, 5, nullcontext),
    ],
}


def same_work() -> dict[str, tuple[hotlap.Workload, str]]:
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
    convolutions = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10))

    def batch(*shape: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(torch.randn(shape), torch.randint(10, shape[:1]))]

    return {
        "Two convolutions, training": (
            hotlap.Workload(convolutions, batch(16, 3, 32, 32)),
            "train",
        ),
        "An MLP, training": (hotlap.Workload(mlp, batch(256, 256)), "train"),
        "ResNet-20, inference": (workload(1), "infer"),
    }


def idle_knobs(pairs: int, tries: int = 5) -> None:
    """Recipes that differ from the baseline's and change nothing, judged by their intervals."""
    threads = f"threads={torch.get_num_threads()}"
    recipes = [threads, "activation=off", f"{threads},activation=off", f"{threads},tf32=off"]
    print("| Workload | Comparisons | Interval says `faster` | `slower` | Mean speed-up |")
    print("|---|---|---|---|---|")
    for name, (job, mode) in same_work().items():
        found = []
        for _ in range(tries):
            result = hotlap.compare(job, recipes, mode=mode, pairs=pairs, progress=False)
            found += [row.speedup for row in result.variants]
            print(name, *found[-len(recipes) :], file=sys.stderr, flush=True)
        count = Counter(each.verdict() for each in found)
        mean = geometric_mean(each.value for each in found)
        print(f"| {name} | {len(found)} | {count['faster']} | {count['slower']} | {mean:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=[*CASES, "idle-knobs"])
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    if args.cases == "idle-knobs":
        idle_knobs(args.pairs)
        return
    options = {"mode": "infer", "pairs": args.pairs, "progress": False}
    print("| The new code | Tries | `faster` | `slower` | The gate tripped | Mean speed-up |")
    print("|---|---|---|---|---|---|")
    for name, old, new, tries, beside in CASES[args.cases]:
        count, found = Counter(), []
        with beside():
            for _ in range(tries):
                result = hotlap.compare(
                    workload(old), against=workload(new), fail_above=0.05, **options
                )
                (row,) = result.variants
                count.update({row.verdict: 1, "tripped": result.gate.tripped})
                found.append(row.speedup.value)
                print(f"{name}: {row.verdict}, {row.speedup}", file=sys.stderr, flush=True)
        figures = " | ".join(str(count[key]) for key in ("faster", "slower", "tripped"))
        print(f"| {name} | {tries} | {figures} | {geometric_mean(found):.2f}× |", flush=True)


if __name__ == "__main__":
    main()
