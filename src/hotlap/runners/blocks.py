"""How many steps go into a timed block, and how many run untimed before it."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from hotlap.runners.stepper import Steps

BLOCK_SECONDS = 0.05
_SETTLING_SECONDS = 0.01
_SHORT_EPOCH_SECONDS = 0.5
_LOADER_KEEPS_UP = 0.03


@dataclass(frozen=True)
class Warmed:
    step_seconds: float
    data_share: float
    queue_depth: int
    epoch_steps: int | None
    # Applying the recipe and all the steps so far.
    seconds_so_far: float
    samples_so_far: int
    # After how many steps a script's uneven steps repeat.
    cycle: int = 1
    # The job's own, from starting Python to the first step.
    setup_seconds: float = 0.0


class BlockPlan:
    def __init__(self, warmed: Warmed, seconds: float = BLOCK_SECONDS) -> None:
        self._warmed, self._target = warmed, seconds
        self._step_seconds = deque([warmed.step_seconds], maxlen=30)
        self._waits = warmed.data_share > _LOADER_KEEPS_UP

    @property
    def step_seconds(self) -> float:
        return max(median(self._step_seconds), 1e-6)

    def timed_steps(self) -> int:
        steps = max(1, round(self._target / self.step_seconds))
        epoch = self._warmed.epoch_steps
        # Whole cycles: of a short epoch with its last batch and restart, or of the workers' bursts.
        if epoch and epoch * self.step_seconds <= _SHORT_EPOCH_SECONDS:
            cycle = epoch
        else:
            cycle = max(1, self._warmed.queue_depth if self._waits else 1)
            cycle = math.ceil(cycle / self._warmed.cycle) * self._warmed.cycle
        return math.ceil(steps / cycle) * cycle

    def untimed_steps(self) -> int:
        """Enough to wake threads and caches, and to use up what was loaded while suspended.

        A loader that keeps up has a full queue in a long run too, so nothing is owed there.
        """
        waking = int(_SETTLING_SECONDS / self.step_seconds)
        return max(waking, self._warmed.queue_depth if self._waits else 0)

    def learn(self, block: Steps) -> None:
        self._step_seconds.append(block.seconds / len(block.each))
        self._waits |= block.waited > _LOADER_KEEPS_UP * block.seconds
