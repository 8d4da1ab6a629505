"""The runner that a packed job stands for."""

import time
from collections.abc import Mapping
from pathlib import Path

from hotlap.recipe import Value
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.targets.packing import PackedJob


def start_runner(
    packed: PackedJob,
    recipe: Mapping[str, Value],
    scratch: Path,
    matching_draws: bool = False,
    confines: bool = False,
) -> Runner | ScriptRunner:
    if packed.spec.is_script:
        script = ScriptRunner(packed, recipe, scratch, matching_draws)
        script.confines = confines
        script.start()
        return script
    Team.of_this_process().choose_gpu()
    workload, began = packed.open(), time.perf_counter()
    runner = Runner(workload, recipe, packed.spec.mode, scratch, matching_draws, packed.tolerance)
    runner.setup_seconds = time.perf_counter() - began
    if confines:
        runner.confine()
    return runner
