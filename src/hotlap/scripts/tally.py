"""Counting the samples in a script's steps, and telling its training data from the rest."""

from collections import deque
from collections.abc import Callable
from typing import Any

from hotlap.data.batches import count_samples, sample_counter

# A framework may fetch this many batches before it uses them.
_LOOK_AHEAD = 2


class Source:
    """One data set, however many loaders and epochs read it."""

    def __init__(self, dataset: object) -> None:
        self.dataset = dataset  # so that its id stays its own
        self.loader: Any = None
        self.trains = False
        self.sizes: deque[int] = deque(maxlen=4096)
        self._count: Callable[[Any], int] | None = None

    def add(self, batch: Any) -> None:
        if self._count is None:
            size = getattr(self.loader, "batch_size", None)
            self._count = sample_counter(batch, size) if size else count_samples
        self.sizes.append(self._count(batch))

    def take(self, passes: int) -> tuple[int, int]:
        """The samples and the batches of a step that made this many passes."""
        count = min(len(self.sizes), max(passes, 1, len(self.sizes) - _LOOK_AHEAD))
        return sum(self.sizes.popleft() for _ in range(count)), count
