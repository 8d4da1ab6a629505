"""Keeping work that grows with a run, such as redrawing its report, to a share of its time."""

import time
from collections.abc import Callable

# So that a run of the usual size never skips any.
_FREE_SECONDS = 2.0
_SHARE = 0.05


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began, self._spent = clock, clock(), 0.0

    def maybe(self, work: Callable[[], object]) -> None:
        """Skip `work` if its earlier calls have used up their share."""
        now = self._clock()
        if self._spent <= _FREE_SECONDS + _SHARE * (now - self._began):
            work()
            self._spent += self._clock() - now
