"""The operator pass: a few steps under torch.profiler, lined up with the recorder's log."""

import bisect
import json
import os
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.profiler import ProfilerActivity

from hotlap.machine import devices
from hotlap.profiling.call_tree import CallTree, Reading
from hotlap.profiling.recorder import PHASE, Event, Recorder
from hotlap.profiling.sites import Site
from hotlap.profiling.thinning import Thinning
from hotlap.runners.stepper import STEP_START, Stepper

TraceEvent: TypeAlias = dict[str, Any]

# Each stamp leaves one of these in the trace, which gives its time on the profiler's own clock.
_MARK = "hotlap::mark"
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
LAUNCHES = ("cuda_runtime", "cuda_driver")
# The profiler drops each kernel that the GPU's clock, which drifts, puts outside its window. So
# the window is this many seconds wider at both ends, and wider still if kernels were lost.
MARGINS = (0.1, 2.0)


@dataclass
class Capture:
    """The first step only serves to see what it leaves allocated, and to warm the profiler up."""

    trace: dict[str, Any]
    tree: CallTree
    reading: Reading
    times: list[float]  # of each logged event, in the trace's microseconds
    step_starts: list[int]  # as positions in the log
    # Of a generation, whose start alone is captured: for how many each stretch stands.
    weights: list[float] | None = None

    @property
    def steps(self) -> int:
        return len(self.step_starts) - 1

    @property
    def start(self) -> float:
        return self.times[self.step_starts[1]]

    @cached_property
    def events(self) -> list[TraceEvent]:
        timed = (event for event in self.trace["traceEvents"] if "ts" in event)
        return sorted(timed, key=lambda event: (event["ts"], -event.get("dur", 0)))

    def has_lost_kernels(self) -> bool:
        """Whether the trace has a launch, in a step that counts, without its kernel."""
        ran = {e["args"].get("correlation") for e in self.events if e.get("cat") in DEVICE_WORK}
        return any(
            event["args"].get("correlation") not in ran
            for event in self.events
            if event.get("cat") in LAUNCHES and "LaunchKernel" in event["name"]
            if event["ts"] >= self.start
        )

    def position_at(self, time: float) -> int:
        """The stretch of the log that holds this moment."""
        return max(0, bisect.bisect_right(self.times, time) - 1)

    def weight_at(self, time: float) -> float:
        return self.weights[self.position_at(time)] if self.weights else 1.0

    def owner_at(self, time: float) -> str:
        """A layer's path, or a phase in brackets."""
        position = self.position_at(time)
        slot = self.reading.slots[position]
        return (
            self.tree.calls[slot // 2].path if slot >= 0 else f"({self.reading.phases[position]})"
        )


def capture(
    runner: Stepper,
    sites: list[Site],
    tree: CallTree,
    steps: int,
    scratch: Path,
    memory: bool = True,
    margin: float = MARGINS[0],
) -> Capture:
    def mark() -> None:
        with _RecordFunctionFast(_MARK):
            pass

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU]
    if on_gpu := runner.device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    file = scratch / f"capture-{os.getpid()}.json"
    profiler = torch.profiler.profile(activities=activities, profile_memory=memory)
    profiling, events = ExitStack(), list[Event]()

    def stop_early() -> None:
        events.extend([*recorder.events, (PHASE, "other", None, 0)])
        mark()
        devices.synchronize(runner.device)
        time.sleep(margin * on_gpu)
        profiling.close()

    thinning = Thinning(on_first_skip=stop_early) if runner.generates else None
    recorder = Recorder(runner, sites, mark, thinning=thinning)
    with warnings.catch_warnings(action="ignore"):
        with profiling:
            profiling.enter_context(profiler)
            time.sleep(margin * on_gpu)
            with recorder.recording():
                if not steps:  # a script of one step has none to spare
                    runner.begin_phase(STEP_START)
                runner.advance(steps + 1)
                devices.synchronize(runner.device)
            time.sleep(margin * on_gpu)
        profiler.export_chrome_trace(str(file))
    trace = json.loads(file.read_bytes().decode(errors="replace"), strict=False)
    file.unlink()
    times = sorted(event["ts"] for event in trace["traceEvents"] if event.get("name") == _MARK)
    weights = thinning.weights(len(events)).tolist() if thinning and events else None
    events = events or recorder.events
    assert len(times) == len(events), "the profiler dropped events"
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event.get("name") != _MARK]
    starts = [i for i, event in enumerate(events) if event[:2] == (PHASE, STEP_START)]
    return Capture(trace, tree, tree.read(events), times, starts, weights)
