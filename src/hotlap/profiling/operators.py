"""The table of operators and kernels, each with the layers that caused it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from hotlap.profiling.capture import DEVICE_WORK, LAUNCHES, Capture, TraceEvent
from hotlap.results.profile import Operator
from hotlap.runners.stepper import VALIDATION

_LAYERS_LISTED = 10
# The autograd engine's frame around each node, which would repeat the node's row.
_ENGINE_FRAME = "autograd::engine::evaluate_function"


@dataclass
class _Tally:
    calls: float = 0
    total: float = 0.0
    own_by_layer: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


def operator_table(capture: Capture) -> list[Operator]:
    tallies: defaultdict[tuple[str, bool], _Tally] = defaultdict(_Tally)
    open_by_thread: defaultdict[object, list[tuple[TraceEvent, str]]] = defaultdict(list)
    launched = {
        event["args"].get("correlation"): event["ts"]
        for event in capture.events
        if event.get("cat") in LAUNCHES
    }
    for event in capture.events:
        kernel = event.get("cat") in DEVICE_WORK
        if not (kernel or event.get("cat") == "cpu_op") or event["name"].startswith(_ENGINE_FRAME):
            continue
        # A kernel runs later than its launch, and it is the launch that says whose it is.
        began: Any = (
            launched.get(event["args"].get("correlation"), event["ts"]) if kernel else event["ts"]
        )
        if began < capture.start or capture.owner_at(began) == f"({VALIDATION})":
            continue
        owner, tally = capture.owner_at(began), tallies[event["name"], kernel]
        weight = capture.weight_at(began)
        tally.calls += weight
        tally.total += weight * event["dur"]
        tally.own_by_layer[owner] += weight * event["dur"]
        if not kernel:
            stack = open_by_thread[event["tid"]]
            while stack and stack[-1][0]["ts"] + stack[-1][0]["dur"] <= event["ts"]:
                stack.pop()
            if stack:
                outer, outer_owner = stack[-1]
                tallies[outer["name"], False].own_by_layer[outer_owner] -= weight * event["dur"]
            stack.append((event, owner))
    per_step = 1e-6 / capture.steps
    rows = [
        Operator(
            name=name,
            kernel=kernel,
            calls=tally.calls / capture.steps,
            own_seconds=max(0.0, sum(tally.own_by_layer.values()) * per_step),
            total_seconds=tally.total * per_step,
            layers={
                path: max(0.0, own * per_step)
                for path, own in Counter(tally.own_by_layer).most_common(_LAYERS_LISTED)
            },
        )
        for (name, kernel), tally in tallies.items()
    ]
    return sorted(rows, key=lambda row: (not row.kernel, -row.own_seconds))
