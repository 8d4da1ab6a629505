"""`trace.json`: the profiler's own trace, with a track of phase and layer spans above it."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

from hotlap.profiling.capture import Capture, TraceEvent

TRACE = "trace.json"
_TRACK = 1  # no real thread has this id in a worker
# About 20 MB. One step can have far more, as under LBFGS or with a loop over time.
_MOST_EVENTS = 100_000


def write_trace(capture: Capture, path: Path, data: str) -> bool:
    """Returns whether it holds all of the captured steps, rather than only their beginning."""
    start = capture.start
    beyond = [event["ts"] for event in capture.events if event["ts"] >= start][_MOST_EVENTS:]
    end = beyond[0] if beyond else math.inf
    pid = os.getpid()
    track = {"ph": "M", "pid": pid, "tid": _TRACK}
    events = [
        track | {"name": "thread_name", "args": {"name": "phases and layers"}},
        track | {"name": "thread_sort_index", "args": {"sort_index": -1}},
        *(
            {"ph": "X", "pid": pid, "tid": _TRACK} | span
            for span in _spans(capture)
            if span["ts"] < end
        ),
        *(e for e in capture.trace["traceEvents"] if e["ph"] == "M" or start <= e["ts"] < end),
    ]
    content = {"displayTimeUnit": "ms", "otherData": {"data": data}, "traceEvents": events}
    path.write_text(json.dumps(content, separators=(",", ":")))
    return not beyond


def _spans(capture: Capture) -> Iterator[TraceEvent]:
    reading, first = capture.reading, capture.step_starts[1]

    def span(name: str, category: str, start: int, end: int) -> TraceEvent:
        began = capture.times[start]
        length = round(capture.times[end] - began, 3)
        return {"name": name or "(model)", "cat": category, "ts": began, "dur": length}

    def runs(values: list[str] | list[int]) -> Iterator[tuple[int, int]]:
        for _, run in itertools.groupby(range(first, len(values) - 1), key=values.__getitem__):
            positions = list(run)
            yield positions[0], positions[-1] + 1

    for start, end in runs(reading.phases):
        yield span(reading.phases[start], "phase", start, end)
    for call, start, end in sorted(reading.spans, key=lambda each: each[1]):
        if start >= first:
            yield span(call.path, "forward", start, end)
    for start, end in runs(reading.slots):
        if (slot := reading.slots[start]) >= 0 and slot % 2:
            yield span(capture.tree.calls[slot // 2].path, "backward", start, end)
