"""Turning the recorder's log into a tree of calls, and saying whose each stretch of the log is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotlap.profiling.recorder import ENTER, EXIT, NODE, PAUSE, PHASE, Event
from hotlap.profiling.sites import Site
from hotlap.recipe import Mode
from hotlap.runners.stepper import STEP_START


@dataclass(eq=False)
class Call:
    """One call that steps have in common: the nth of a module or function under its caller."""

    index: int
    who: Site | str
    caller: "Call | None"
    path: str
    callees: dict[tuple[Site | str, int], "Call"] = field(default_factory=dict)
    # In a generation: it stands for the calls of all the tokens after the first.
    repeats: bool = False

    @property
    def forward_slot(self) -> int:
        return 2 * self.index

    @property
    def backward_slot(self) -> int:
        return 2 * self.index + 1


class Reading(NamedTuple):
    """For each event, about the stretch between it and the next."""

    phases: list[str]
    # A call's forward or backward slot; -1 where the time is no call's.
    slots: list[int]
    # The ENTER and EXIT events of each forward call.
    spans: list[tuple[Call, int, int]]


class CallTree:
    def __init__(self, mode: Mode) -> None:
        # The top stands for all of the forward phase that is outside the model.
        name = "loss" if mode == "train" else "step"
        self.top = Call(0, name, None, f"({name})")
        self.calls = [self.top]
        # Of a generation: how often each model is called before its second token. The calls
        # after those are all taken for one.
        self.early_calls: Mapping[Site, int] | None = None
        self._first_call_of: dict[Site | str, Call] = {}

    def read(self, events: Sequence[Event]) -> Reading:
        """Read whole steps, adding the calls that are new."""
        reading = Reading([], [], [])
        phase, paused = "other", False
        stack: list[tuple[Call, int, Counter[Site | str]]] = []
        running: list[Call] = []  # after each event
        called: Counter[Site | str] = Counter()  # from the top, in this step
        unclaimed: list[int] = []  # backward stretches, until their node reports
        for position, (kind, who, _, _) in enumerate(events):
            if kind == PHASE:
                self._claim(reading, unclaimed, self.top)
                phase = who
                called = Counter() if phase == STEP_START else called
                stack = [(self.top, position, called)] if phase == "forward" else []
            elif kind == PAUSE:
                paused = who
            elif kind == NODE:
                self._claim(reading, unclaimed, running[who])
            elif kind == ENTER and phase == "forward":
                caller, _, counts = stack[-1]
                counts[who] += 1
                nth = min(counts[who], self._folded_at(caller, who) or counts[who])
                call = caller.callees.get((who, nth)) or self._add(caller, who, nth)
                stack.append((call, position, Counter()))
            elif kind == ENTER:
                stack.append((self._first_call_of.get(who, self.top), position, Counter()))
            elif kind == EXIT:
                call, start, _ = stack.pop()
                if phase == "forward":
                    reading.spans.append((call, start, position))
            running.append(stack[-1][0] if stack else self.top)
            reading.phases.append("profiler" if paused else phase)
            if paused or not stack:
                reading.slots.append(-1)
                if phase == "backward" and not paused:
                    unclaimed.append(position)
            else:
                reading.slots.append(running[-1].forward_slot + (phase == "backward"))
        return reading

    def in_order(self) -> Iterator[Call]:
        pending = [self.top]
        while pending:
            call = pending.pop()
            yield call
            pending += reversed(call.callees.values())

    def stretch(self, factor: float) -> NDArray[np.float64]:
        """By slot: what turns a generation into one with `factor` times the later tokens."""
        repeats = [call.repeats or call is self.top for call in self.calls]
        return np.where(np.repeat(repeats, 2), factor, 1.0)

    def _folded_at(self, caller: Call, who: Site | str) -> int | None:
        if self.early_calls is None:
            return None
        if isinstance(who, Site) and who in self.early_calls:
            return self.early_calls[who] + 1
        return 2 if caller is self.top else None

    def _add(self, caller: Call, who: Site | str, nth: int) -> Call:
        if isinstance(who, Site):
            path = who.path
        else:
            path = f"{caller.path}.{who}()" if caller.path else f"{who}()"
        call = caller.callees[who, nth] = Call(len(self.calls), who, caller, path)
        call.repeats = caller.repeats or nth == self._folded_at(caller, who)
        self.calls.append(call)
        self._first_call_of.setdefault(who, call)
        return call

    @staticmethod
    def _claim(reading: Reading, unclaimed: list[int], call: Call) -> None:
        while unclaimed:
            reading.slots[unclaimed.pop()] = call.backward_slot
