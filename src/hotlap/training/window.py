"""Steps before training starts, which are measured and then undone."""

import time
from pathlib import Path

from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.capture import capture
from hotlap.profiling.operators import operator_table
from hotlap.profiling.python_calls import CPROFILE, run_cprofile
from hotlap.profiling.sites import find_sites
from hotlap.profiling.trace import TRACE, write_trace
from hotlap.results.profile import Operator
from hotlap.runners.runner import Runner
from hotlap.training.state import undone

_WARM_STEPS = 3
_PROFILED_STEPS = {"torch": 3, "cprofile": 10}
_ALONE_SECONDS, _ALONE_STEPS = 2.0, 100


def profile_window(runner: Runner, profiler: str, folder: Path) -> tuple[str, list[Operator]]:
    """The file that was written, and torch.profiler's table."""
    with undone(runner):
        runner.advance(_WARM_STEPS)
        steps = _PROFILED_STEPS[profiler]
        if profiler == "cprofile":
            run_cprofile(runner, steps, folder)
            return CPROFILE, []
        captured = capture(
            runner, find_sites(runner), CallTree("train"), steps, folder, memory=False
        )
    write_trace(captured, folder / TRACE, runner.origin.data)
    return TRACE, operator_table(captured)


def speed_alone(runner: Runner) -> float:
    """Samples a second of this process, while the other ranks wait."""
    with undone(runner):
        runner.advance(_WARM_STEPS)
        blocks, deadline = [runner.advance(2)], time.monotonic() + _ALONE_SECONDS
        while time.monotonic() < deadline and len(blocks) < _ALONE_STEPS / 2:
            blocks.append(runner.advance(2))
    return sum(block.samples for block in blocks) / sum(block.seconds for block in blocks)
