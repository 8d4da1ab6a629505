"""Which of a script's optimizers have stepped, and whether that completes a step."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

# An optimizer that has stepped before is waited for this many updates of another.
_LONGEST_CYCLE = 32


class Updates:
    def __init__(self) -> None:
        # After how many steps the rarest optimizer has its turn.
        self.cycle = 1
        # Both by the optimizer's id.
        self.in_this_step: Counter[int] = Counter()
        self.last_step: dict[int, int] = {}

    def add(self, optimizer: Optimizer, step: int, known: Sequence[Optimizer]) -> bool:
        """Returns whether no other optimizer is still to come in this step."""
        key = id(optimizer)
        if key in self.last_step and self.cycle < step - self.last_step[key] <= _LONGEST_CYCLE:
            self.cycle = step - self.last_step[key]
        self.last_step[key] = step
        self.in_this_step[key] += 1
        awaited = set(map(id, known)) - self.in_this_step.keys()
        if step or self.in_this_step[key] > 1:
            awaited &= self.last_step.keys()  # the others were made and never used
        if awaited and self.in_this_step[key] >= _LONGEST_CYCLE:  # they are used no more
            self.last_step, awaited = dict.fromkeys(self.in_this_step, step), set()
        return not awaited


def innermost(optimizer: Any) -> Optimizer:
    """Lightning and Accelerate hand over wrappers."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer
