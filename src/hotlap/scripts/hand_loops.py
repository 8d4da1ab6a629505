"""Which of an inference script's calls make up one generation, and so one step.

Nothing says that a loop has made its last token, so its step ends when something else begins: a
call that doesn't continue it, a batch from a loader, or the end of the script.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from hotlap.generation.facts import work_of_call
from hotlap.generation.loops import Follower
from hotlap.pytorch.places import callers

# A loop may be endless.
_MOST_ROUNDS = 2048
# A model that is called this often with no loop after it has nothing to do with one.
_MOST_CALLS_BEFORE = 3


@dataclass
class Loop:
    """Models are numbered by their first calls, which holds when the script is run again."""

    # The one that is given the tokens, and all that are called for each token.
    driver: int | None = None
    members: set[int] = field(default_factory=set)


class Made(NamedTuple):
    rows: int = 0
    rounds: int = 0
    work: int = 0


class HandLoops:
    def __init__(self) -> None:
        self.loop = Loop()
        # Whether a step is ending at a call that is itself inside the loop over tokens.
        self.is_inside_loop = False
        self._follower = Follower()
        self._numbers: dict[int, int] = {}
        self._calls = 0
        self._latest_call: dict[int, int] = {}
        self._before_loop: Counter[int] = Counter()
        self._made, self._has_continued = Made(), False
        self._loop_lines: list[object] = []

    @property
    def rounds(self) -> int:
        return self._made.rounds

    @property
    def is_open(self) -> bool:
        """Whether the step is whole, unless the next call continues it."""
        return self.rounds > 0

    def forget(self) -> None:
        """Windows that come from a loader are data, however they overlap."""
        self._follower.forget()

    def before(
        self, module: nn.Module, args: Any, kwargs: Any, end_step: Callable[[], None]
    ) -> None:
        loop, number = self.loop, self._numbers.setdefault(id(module), len(self._numbers))
        link = self._follower.link(module, args, kwargs)
        continues = bool(link and link.kind) and (
            loop.driver == number or number not in loop.members
        )
        if continues:
            since = self._latest_call[number]
            members = {each for each, call in self._latest_call.items() if call >= since}
            loop.members = members | (loop.members if loop.driver == number else set())
            loop.driver = number
            self._loop_lines = self._loop_lines or _running_lines()
        self._calls += 1
        self._latest_call[number] = self._calls
        is_part = continues or (number in loop.members and number != loop.driver)
        if self.is_open and (not is_part or self.rounds >= _MOST_ROUNDS):
            self.is_inside_loop = _running_lines() == self._loop_lines
            end_step()
            self.is_inside_loop = False
        self._has_continued |= continues
        # The very first call may be a prefill, though no loop is known yet.
        if link and (number == loop.driver or (self._calls == 1 and loop.driver is None)):
            rows, rounds, work = self._made
            self._made = Made(rows or link.rows, rounds + 1, work + work_of_call(*link[1:]))
        elif not self.is_open:
            self._before_loop[number] += 1

    def keeps_step_open(self, module: nn.Module, output: Any) -> bool:
        """After a call."""
        has_logits = self._follower.returned(module, output)
        if self.loop.driver is None:
            self._made = self._made if has_logits else Made()
            return self.is_open
        if max(self._before_loop.values(), default=0) >= _MOST_CALLS_BEFORE:
            self.loop.driver, self.loop.members = None, set()
        return self.loop.driver is not None

    def take(self) -> Made:
        """At the end of a step. One call alone is no generation."""
        made = self._made if self._has_continued else Made()
        self._made, self._has_continued = Made(), False
        self._before_loop.clear()
        return made


def _running_lines() -> list[object]:
    return [(frame.f_code, frame.f_lineno) for frame in callers(sys._getframe())]
