"""Which of a script's own lines take the time outside its model, by sampling a few steps."""

import copy
import re
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from hotlap.pytorch.places import Place, callers, is_users_file
from hotlap.results.profile import Phases, ScriptLine
from hotlap.runners.stepper import LOADING, VALIDATION, Steps
from hotlap.scripts.held_loop import HeldLoop

_INTERVAL_SECONDS = 0.001
_LEAST_SHARE, _MOST_LINES = 0.005, 20
# The first that matches the line, its function's name or a module that it has called into.
_KINDS = {
    "gc.collect": r"\bgc\.collect\b",
    "empty_cache": r"\bempty_cache\b",
    "saving": r"\btorch\.(save|serialization)\b|\bsave_\w+\(|\bsafetensors\b",
    "logging": r"\b(print|logging|logger|wandb|mlflow|tensorboard|add_scalars?|set_postfix)\b",
    "tokenising": r"(?i)tokeni[sz]|tiktoken",
    "data": r"(?i)\bdef (\w*_)?(batch|batches|data|load|collate)(_\w*)?\b|\b(get|next)_batch\(",
}


def sample_lines(runner: HeldLoop, count: int) -> tuple[Steps, list[ScriptLine]]:
    if not _can_sample():
        return runner.advance(count), []
    times = _LineTimes(runner)
    with times.sampling():
        steps = runner.advance(count)
    return steps, times.lines(count, (steps.seconds + steps.validation_seconds) / count)


def with_own_loading(phases: Phases, lines: Sequence[ScriptLine]) -> Phases:
    """A function such as `get_batch` is a script's loader, in whichever phase it is called."""
    phases = copy.copy(phases)
    for line in lines:
        if line.kind in ("data", "tokenising") and line.phase not in (LOADING, VALIDATION):
            moved = min(line.seconds, getattr(phases, line.phase))
            setattr(phases, line.phase, getattr(phases, line.phase) - moved)
            phases.data += moved
    return phases


def _can_sample() -> bool:
    """It needs the alarm signal, which the script may be using."""
    return (
        hasattr(signal, "setitimer")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    )


class _LineTimes:
    def __init__(self, runner: HeldLoop) -> None:
        self._runner = runner
        self._seconds: dict[tuple[str, int, str, str, str], float] = defaultdict(float)
        self._last = 0.0

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self._last = time.perf_counter()
        before = signal.signal(signal.SIGALRM, self._sample)
        signal.siginterrupt(signal.SIGALRM, False)  # or a library's read or write could fail
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def _sample(self, _: int, frame: FrameType | None) -> None:
        """A signal waits for a call into C to end, so a sample weighs the time since the last."""
        now, finder = time.perf_counter(), self._runner.finder
        seconds, self._last, phase = now - self._last, now, finder.clock.phase
        if phase == "optimizer" or (finder.is_busy and phase not in (LOADING, VALIDATION)):
            return
        users = (each for each in callers(frame) if is_users_file(each.f_code.co_filename))
        own = next((each for each in users if _name(each) != "forward"), None)
        if own is None or not own.f_lineno:  # the jump back to a loop's start has no line
            return
        called = ""
        while frame and frame is not own:
            called, frame = frame.f_globals.get("__name__", ""), frame.f_back
        self._seconds[own.f_code.co_filename, own.f_lineno, _name(own), phase, called] += seconds

    def lines(self, steps: int, step_seconds: float) -> list[ScriptLine]:
        """`steps` were sampled, and took `step_seconds` each with their validation."""
        found: dict[tuple[str, int, bool], ScriptLine] = {}
        longest_first = sorted(self._seconds.items(), key=lambda item: -item[1])
        for (file, number, function, phase, called), seconds in longest_first:
            place = Place.at(file, number)
            line = ScriptLine(
                file=place.file,
                line=number,
                text=place.text,
                kind=_kind(f"{place.text} {called} def {function}", phase),
                seconds=0.0,
                share=0.0,
                phase=phase,
            )
            line = found.setdefault((file, number, phase == VALIDATION), line)
            line.seconds += seconds / steps
            line.share = line.seconds / step_seconds
        shown = (line for line in found.values() if line.share >= _LEAST_SHARE)
        return sorted(shown, key=lambda line: -line.seconds)[:_MOST_LINES]


def _name(frame: FrameType) -> str:
    return frame.f_code.co_name


def _kind(words: str, phase: str) -> str:
    kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, words)), "other")
    if kind in ("other", "data"):
        return {VALIDATION: "validation", LOADING: "data"}.get(phase, kind)
    return kind
