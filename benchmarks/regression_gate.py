"""How often `compare --against --fail-above 5%` passes unchanged code, and fails slowed code.

python benchmarks/regression_gate.py [--unchanged 20] [--slowed 5] [--pairs 5]
"""

import argparse
import time

import torch
from torch import nn

import hotlap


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", type=int, default=20)
    parser.add_argument("--slowed", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    for name, share, tries in (
        ("unchanged", 0.0, args.unchanged),
        ("20% slower", 0.2, args.slowed),
    ):
        tripped = called = 0
        for _ in range(tries):
            result = hotlap.compare(
                workload(0.0),
                against=workload(share),
                fail_above=0.05,
                mode="infer",
                pairs=args.pairs,
                progress=False,
            )
            (row,) = result.variants
            tripped += result.gate.tripped
            called += row.verdict in ("faster", "slower")
            print(f"  {row.verdict}: {row.speedup}", flush=True)
        print(f"{name}: the gate tripped in {tripped} of {tries}; {called} called faster or slower")


if __name__ == "__main__":
    main()
