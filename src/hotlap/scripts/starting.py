"""The runner that a parcel stands for."""

import time
from collections.abc import Mapping
from pathlib import Path

from hotlap.recipe import Value
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.targets.parcel import Parcel


def start_runner(
    parcel: Parcel, recipe: Mapping[str, Value], scratch: Path, matching_draws: bool = False
) -> Runner | ScriptRunner:
    if parcel.spec.is_script:
        script = ScriptRunner(parcel, recipe, scratch, matching_draws)
        script.start()
        return script
    Team.of_this_process().choose_gpu()
    workload, began = parcel.open(), time.perf_counter()
    runner = Runner(workload, recipe, parcel.spec.mode, scratch, matching_draws, parcel.tolerance)
    runner.setup_seconds = time.perf_counter() - began
    return runner
