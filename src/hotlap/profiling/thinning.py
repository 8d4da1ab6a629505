"""Recording a few of a generation's hundreds of model calls, which then stand for the others."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotlap.generation.loops import tokens_in
from hotlap.profiling.sites import Site
from hotlap.pytorch.tensors import tensors_in

# The fewest have a later token's call among them, even if the model is first asked for the
# language. More are recorded while the log is short.
_FEWEST_CALLS, _MOST_CALLS, _MOST_EVENTS = 3, 32, 5000
# Later calls have longer caches, so these are recorded too.
_LATER_CALLS = frozenset(4**power for power in range(1, 8))


@dataclass
class Recorded:
    # Positions in the log: where the call before it ended, and its own ENTER and EXIT.
    after: int
    start: int
    end: int
    size: int
    weight: float = 1.0


class Thinning:
    """A call that is left out counts as the model's last recorded one, scaled by their inputs.

    `on_first_skip` ends the recording: no call is recorded after it.
    """

    def __init__(
        self,
        unwatched: Callable[[], AbstractContextManager[Any]] = nullcontext,
        on_first_skip: Callable[[], None] | None = None,
    ) -> None:
        self.unwatched, self._on_first_skip = unwatched, on_first_skip
        self.latest: dict[Site, Recorded] = {}
        self._recorded: list[Recorded] = []
        self._calls: Counter[Site] = Counter()
        self._has_ended = False

    def recorded(self, site: Site, args: Any, kwargs: Any, position: int) -> Recorded | None:
        """Before an outermost call, when the log has this many events. None if it is left out."""
        self._calls[site] += 1
        number, size = self._calls[site], _size(args, kwargs)
        has_room = number <= _FEWEST_CALLS or (number <= _MOST_CALLS and position < _MOST_EVENTS)
        if not self._has_ended and (
            has_room or (number in _LATER_CALLS and not self._on_first_skip)
        ):
            after = self._recorded[-1].end if self._recorded else position
            self.latest[site] = Recorded(after, position, position, size)
            self._recorded.append(self.latest[site])
            return self.latest[site]
        if self._on_first_skip and not self._has_ended:
            self._has_ended = True
            self._on_first_skip()
        if like := self.latest.get(site):
            like.weight += size / like.size
        return None

    def weights(self, events: int) -> NDArray[np.float64]:
        """For how many each stretch of the log stands."""
        weights = np.ones(events)
        for each in self._recorded:
            # Once the recording has ended, the sampling between the calls is missing too.
            weights[each.after if self._has_ended else each.start : each.end] = each.weight
        return weights


def _size(args: Any, kwargs: Any) -> int:
    with torch._C.DisableTorchFunction():
        inputs = tokens_in(args, kwargs) or list(tensors_in((args, kwargs)))[:1]
        return max(1, sum(each.numel() for each in inputs))
