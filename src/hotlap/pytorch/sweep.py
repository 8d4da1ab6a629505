"""Holding a converted model to PyTorch on the extreme inputs, and on as many others as fit."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from hotlap.errors import HotlapError, Rejected, one_line
from hotlap.pytorch.closeness import (
    OUTPUT_BOUND,
    least_exact_bound,
    output_error,
    pooled,
    worst_gap,
)
from hotlap.pytorch.extremes import Case, Scan
from hotlap.pytorch.tensors import map_tensors, snapshot, tensors_in

# From a case's inputs to the model's outputs, nested in any way.
Run: TypeAlias = Callable[[Any], Any]

# Outputs are judged together until there are this many samples, or values.
_POOLED_SAMPLES, _POOLED_VALUES = 256, 2**20
# An error is rounding if the inputs' last bit, times this, moves PyTorch's outputs as far.
_ROUNDING_MARGIN = 20


class Refused(HotlapError):
    """The converted model says that it can't take these inputs, which is no wrong result."""


@dataclass
class Coverage:
    found: Scan
    compared: int = 0
    error: float = 0.0
    refusals: list[str] = field(default_factory=list)
    is_repeatable: bool = True

    def described(self, total: int | None = None) -> str:
        """`total` is the number of batches that there are, if that is known."""
        if not self.is_repeatable:
            return "not compared on later batches, since the model's outputs vary between calls"
        found, scanned = self.found, f"{self.found.scanned:,}"
        if found.is_complete and self.compared == found.scanned:
            which = f"all {scanned} batches" if found.scanned != 1 else "the only batch"
        elif found.is_complete:
            which = f"{self.compared:,} of all {scanned} batches"
        else:
            which = f"{self.compared:,} of the {scanned} batches that there was time to scan"
            which += f" (there are {total:,})" if total else ""
        if self.compared + len(self.refusals) < found.scanned:
            which += ", the extreme ones among them"
        said = f"compared with PyTorch on {which} (output error {self.error:.1e})"
        if self.refusals:
            said += f"; it refuses {len(self.refusals):,}, such as {self.refusals[0]}"
        return said


class _Compared(NamedTuple):
    case: Case
    ours: list[torch.Tensor]
    expected: list[torch.Tensor]
    error: float


def sweep(found: Scan, ours: Run, plain: Run, allowed: float, seconds: float) -> Coverage:
    """Raises Rejected if `ours` strays from `plain`. The extremes are compared in any case."""
    deadline, coverage = time.monotonic() + seconds, Coverage(found)
    pools: defaultdict[Any, list[_Compared]] = defaultdict(list)

    def judge_pools() -> None:
        while pools:
            coverage.error = max(coverage.error, _judged(pools.popitem()[1], allowed))

    for index, case in enumerate([*found.extremes, *found.others]):
        if index >= len(found.extremes) and time.monotonic() > deadline:
            break
        try:
            expected = _outputs(plain, case.inputs)
        except Exception:  # the model itself can't take it
            continue
        try:
            outputs = _outputs(ours, case.inputs)
        except Refused as refusal:
            coverage.refusals.append(f"{case.name}: {refusal}")
            continue
        except Exception as error:
            problem = error if isinstance(error, HotlapError) else f"it fails: {one_line(error)}"
            raise Rejected(f"on {case.name}, {problem}") from None
        gap = worst_gap(outputs, expected)
        coverage.compared += 1
        if gap.error > allowed or math.isinf(gap.error):
            if output_error(_outputs(plain, case.inputs), expected) > allowed:
                coverage.is_repeatable = False
                return coverage
            if math.isinf(gap.error):
                raise Rejected(f"on {case.name}, {gap.what}")
            if gap.error <= _rounding(plain, case, expected):
                continue
        pools[tuple(t.shape[1:] for t in expected)].append(
            _Compared(case, outputs, expected, gap.error)
        )
        held = [t for pool in pools.values() for each in pool for t in each.expected[:1]]
        if (
            sum(len(t) if t.ndim else 1 for t in held) >= _POOLED_SAMPLES
            or sum(t.numel() for t in [*held, *expected[1:]]) >= _POOLED_VALUES
        ):
            judge_pools()
    judge_pools()
    return coverage


def _outputs(run: Run, inputs: Any) -> list[torch.Tensor]:
    # The model may change its input in place.
    return list(tensors_in(snapshot(run(map_tensors(torch.clone, inputs)))))


def _judged(pool: list[_Compared], allowed: float) -> float:
    """Together, since a lone output near zero is far off by chance."""
    ours, expected = pooled([each.ours for each in pool]), pooled([each.expected for each in pool])
    assert ours is not None and expected is not None
    gap = worst_gap(ours, expected)
    allowed = max(allowed, least_exact_bound(expected))
    if gap.error <= allowed:
        return gap.error
    worst = max(pool, key=lambda each: each.error)
    if worst.error > allowed:
        alone = worst_gap(worst.ours, worst.expected)
        raise Rejected(f"on {worst.case.name}, {alone.described(allowed)}")
    raise Rejected(f"over {len(pool)} batches, {gap.described(allowed)}")


def _rounding(plain: Run, case: Case, expected: list[torch.Tensor]) -> float:
    """The error that rounding explains. Extreme inputs can magnify it, in PyTorch too."""
    generator = torch.Generator().manual_seed(0)

    def nudged(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        signs = torch.randint(-1, 2, tensor.shape, generator=generator).to(tensor)
        return tensor * (1 + signs * torch.finfo(tensor.dtype).eps)

    try:
        moved = output_error(_outputs(plain, map_tensors(nudged, case.inputs)), expected)
    except Exception:  # it takes only certain values, such as masks of zeros and ones
        return 0.0
    # Any more is a jump, such as another branch, and says nothing of rounding.
    return min(_ROUNDING_MARGIN * moved, OUTPUT_BOUND) if moved <= OUTPUT_BOUND else 0.0
