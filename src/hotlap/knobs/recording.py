"""What a few steps of the baseline showed of where its time goes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from hotlap.knobs.reuse.waste import Waste
from hotlap.results.profile import Phases, Step

Shape = tuple[int, ...]

# Some arithmetic is always left, however small the operators are.
_MOST_OVERHEAD = 0.95


class Operator(NamedTuple):
    name: str
    # Of its tensor arguments, and of its first result.
    inputs: tuple[Shape, ...] = ()
    output: Shape = ()
    # It multiplies matrices: a linear layer, a convolution, attention or a recurrent layer.
    is_product: bool = False
    is_float32: bool = True

    @property
    def is_convolution(self) -> bool:
        return self.is_product and "convolution" in self.name

    @property
    def matrix_sizes(self) -> tuple[int, int, int] | None:
        """Of a product of two fp32 matrices: its rows, the length of its sums, and its columns."""
        if self.name not in ("mm", "addmm") or not self.is_float32 or len(self.inputs) < 2:
            return None
        (rows, inner), (_, columns) = self.inputs[-2:]
        return rows, inner, columns

    @property
    def maps_and_weight(self) -> tuple[Shape, Shape, Shape] | None:
        """Of a 2-D convolution, forward or backward: its input, its output and its weight."""
        if not self.is_convolution or len(self.inputs[0]) != 4:
            return None
        if self.name.endswith("backward"):
            return self.inputs[1], self.inputs[0], self.inputs[2]
        return self.inputs[0], self.output, self.inputs[1]


@dataclass(frozen=True)
class OperatorTimes:
    """Of the forward and backward passes of one step, in eager PyTorch."""

    seconds: dict[Operator, float] = field(default_factory=dict)
    calls: int = 0
    # What calling a tiny layer takes on this machine.
    call_seconds: float = 0.0
    # How much faster the heaviest fp32 product ran in each half precision, casts included.
    half_speedups: dict[str, float] = field(default_factory=dict)
    # How much faster the heaviest fp32 matrix products ran in oneDNN, on the CPU.
    onednn_speedups: dict[Operator, float] = field(default_factory=dict)
    # Of each loss on classes: how many of its rows had a label.
    labelled: dict[Operator, int] = field(default_factory=dict)
    waste: Waste = field(default_factory=Waste)


@dataclass(frozen=True)
class Recording:
    """Each share is of a whole step."""

    step: Step | None = None
    phases: Phases = field(default_factory=lambda: Phases(forward=1.0))
    operators: OperatorTimes = field(default_factory=OperatorTimes)
    # The shares of gc.collect and the like, by name.
    chores: dict[str, float] = field(default_factory=dict)
    # Of a model that gets one sample at a time: a batch size, and its measured speed-up.
    batching: tuple[int, float] | None = None

    def phase_share(self, *names: str) -> float:
        return float(sum(getattr(self.phases, name) for name in names) / self.phases.total)

    @property
    def call_share(self) -> float:
        """Spent on calling the model's operators, and not in them."""
        calling = self.operators.calls * self.operators.call_seconds / self.phases.total
        return min(calling, _MOST_OVERHEAD * self.phase_share("forward", "backward"))

    def share(self, is_counted: Callable[[Operator], object]) -> float:
        """Spent in these operators."""
        seconds = self.operators.seconds
        counted = sum(each for operator, each in seconds.items() if is_counted(operator))
        in_operators = self.phase_share("forward", "backward") - self.call_share
        return counted and in_operators * counted / sum(seconds.values())
