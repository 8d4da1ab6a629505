"""The time of a step and its phases, summed over blocks of steps."""

from collections import deque
from collections.abc import Iterable
from statistics import quantiles

from hotlap.results.profile import PHASES, Phases, Step
from hotlap.runners.stepper import WAITING, Steps

_BLOCKS_KEPT = 1000


class StepTimes:
    def __init__(self, blocks: Iterable[Steps] = ()) -> None:
        self.count = self._samples = self._page_faults = self._tokens = self._positions = 0
        self.seconds = self.validation_seconds = self._kernel_seconds = 0.0
        self._phases, self._phased_count = dict.fromkeys((*PHASES, WAITING), 0.0), 0
        self._per_sample: deque[float] = deque(maxlen=_BLOCKS_KEPT)
        for block in blocks:
            self.add(block)

    def add(self, block: Steps) -> None:
        self.count += len(block.each)
        self.seconds += block.seconds
        self.validation_seconds += block.validation_seconds
        self._samples += block.samples
        self._tokens += block.tokens
        self._positions += block.positions
        self._page_faults += block.page_faults
        self._kernel_seconds += block.kernel_seconds
        self._per_sample.append(block.seconds / max(block.samples, 1))
        self.add_phases(block)

    def add_phases(self, block: Steps) -> None:
        if block.phases:
            self._phased_count += len(block.each)
            for phase, seconds in block.phases.items():
                self._phases[phase] += seconds

    def phases(self) -> Phases | None:
        if not self._phased_count:
            return None
        phases = Phases(*(self._phases[phase] / self._phased_count for phase in PHASES))
        phases.backward += self.waiting()
        return phases

    def waiting(self) -> float:
        """The part of the backward phase that was spent on other ranks."""
        return self._phases[WAITING] / self._phased_count

    def recent_blocks(self) -> list[float]:
        """Seconds a sample."""
        return list(self._per_sample)

    def step(self) -> Step:
        enough = len(self._per_sample) >= 5
        low, median, high = quantiles(self._per_sample) if enough else (1.0, 1.0, 1.0)
        samples = self._samples / self.count
        return Step(
            seconds=self.seconds / self.count,
            samples=int(samples) if samples.is_integer() else samples,
            count=self.count,
            noise=(high - low) / median,
            page_faults=self._page_faults / self.count,
            kernel_seconds=self._kernel_seconds / self.count,
            tokens=self._tokens / self.count if self._positions else None,
            positions=self._positions / self.count if self._positions else None,
        )
