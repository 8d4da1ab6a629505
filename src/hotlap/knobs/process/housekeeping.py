"""Making a job's housekeeping cheap, without taking away what it is there for."""

import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import psutil
import torch
import torch.fx.traceback

from hotlap.knobs.base import NO_EFFECT, Code, Knob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.machine.chores import ANOMALY_MODE, CHORES
from hotlap.pytorch.places import callers
from hotlap.recipe import Value

_LEAST_SHARE = 0.02
# A line's first calls always run: `del model; gc.collect()` is meant to free something now.
_FULL_CALLS = 2
_SHARE_OF_TIME = 0.01
_MOST_GROWTH_BYTES = 64 * 2**20
_MOST_FRAMES = 100_000
_ADVICE = (
    "# Call gc.collect() and torch.cuda.empty_cache() every few hundred steps, not at each one.",
    "# Turn anomaly mode on only while you look for a NaN.",
)


class Housekeeping(Knob):
    name = "housekeeping"
    summary = "Thin out gc.collect and empty_cache, and make anomaly mode's tracebacks cheap"
    order = 10
    why_no_opportunity = "the step spends no time on gc.collect, empty_cache or anomaly mode"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        shares = {k: v for k, v in situation.recording.chores.items() if v > _LEAST_SHARE}
        found = Bottleneck(
            "housekeeping",
            f"The job spends time on {' and '.join(shares)} at its steps. Do that less often.",
            ", ".join(f"{name} takes {share:.0%} of the step" for name, share in shares.items()),
            sum(shares.values()),
        )
        return [relieving({cls.name: "on"}, found, 0.95)] if shares else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=_ADVICE)

    def on_process(self) -> None:
        self._chores: dict[str, Thinned | Tracebacks] = {}
        for name, (owner, attribute) in CHORES.items():
            plain = getattr(owner, attribute)
            plain = plain.plain if isinstance(plain, Thinned | Tracebacks) else plain
            self._chores[name] = Tracebacks(plain) if name == ANOMALY_MODE else Thinned(plain)
            setattr(owner, attribute, self._chores[name])

    def read_back(self) -> str:
        effects = [
            "anomaly mode stays on, with cheaper tracebacks"
            if isinstance(chore, Tracebacks)
            else f"{name} ran in {chore.calls - chore.skipped:,} of {chore.calls:,} calls"
            for name, chore in self._chores.items()
            if chore.calls
        ]
        return "; ".join(effects) or f"{NO_EFFECT}no step called any of {', '.join(CHORES)}"


def held_bytes() -> int:
    on_gpu = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    return int(psutil.Process().memory_info().rss + on_gpu)


class Thinned:
    """A call that frees memory. It runs when memory has grown, or when it costs little to."""

    def __init__(
        self,
        plain: Callable[..., Any],
        clock: Callable[[], float] = time.perf_counter,
        held: Callable[[], int] = held_bytes,
    ) -> None:
        self.plain, self._clock, self._held = plain, clock, held
        self.calls = self.skipped = 0
        self._calls_from: Counter[object] = Counter()
        self._due, self._most_bytes = 0.0, 0
        self._idle_result: int | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # One helper may serve both the steps and the end of a fold.
        place = tuple((frame.f_code, frame.f_lineno) for frame in callers(sys._getframe()))
        self.calls += 1
        self._calls_from[place] += 1
        is_routine = self._calls_from[place] > _FULL_CALLS and not (args or kwargs)
        if is_routine and self._clock() < self._due and self._held() < self._most_bytes:
            self.skipped += 1
            return self._idle_result
        began = self._clock()
        result = self.plain(*args, **kwargs)
        if not (args or kwargs):  # a collection of the young leaves the old garbage
            self._due = began + (self._clock() - began) / _SHARE_OF_TIME
            self._most_bytes = self._held() + _MOST_GROWTH_BYTES
            self._idle_result = None if result is None else 0
        return result


class Tracebacks:
    """The same text as PyTorch's `format_stack`, but each frame is formatted only once."""

    def __init__(self, plain: Callable[[], list[str]]) -> None:
        self.plain, self.calls = plain, 0
        self._texts: dict[tuple[CodeType, int], str] = {}

    def __call__(self) -> list[str]:
        if torch.fx.traceback.has_preserved_node_meta():
            return self.plain()
        self.calls += 1
        if len(self._texts) > _MOST_FRAMES:
            self._texts.clear()
        texts: list[str] = []
        frame: FrameType | None = sys._getframe().f_back
        while frame:
            if (text := self._texts.get(key := (frame.f_code, frame.f_lasti))) is None:
                text = self._texts[key] = traceback.format_stack(frame, limit=1)[0]
            texts.append(text)
            frame = frame.f_back
        return texts[::-1]
