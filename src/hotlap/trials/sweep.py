"""In a trial's worker: holding an engine or TorchScript to PyTorch on more of the user's data."""

import itertools
from collections.abc import Iterator

from hotlap.data.batches import Call
from hotlap.knobs.execution.converted import Converted
from hotlap.pytorch.calls import get_call
from hotlap.pytorch.extremes import Case, scan
from hotlap.runners.sweeping import allowed_error, batches_in_data, scan_data, sweep_calls
from hotlap.scripts.replay import record_step, replaying
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.trials.checks import exact_bound
from hotlap.trials.reference import Reference
from hotlap.trials.trial import Trial


def sweep(
    trial: Trial, reference: Reference, has_metric: bool, tolerance: float, seconds: float
) -> str:
    """How much was covered, or nothing for a recipe that converts no model. Raises Rejected.

    It is the recipe's own model that is the measure, so a model-changing one is swept too.
    """
    runner = trial.runner
    if runner.mode != "infer" or not isinstance(runner.settings.backend, Converted):
        return ""
    if isinstance(runner, ScriptRunner):
        found = scan(_steps(runner), seconds / 2)
        model, total = replaying(runner, [], trial.scratch).model, runner.length
    else:
        found = scan_data(runner, seconds / 2)
        model, total = runner.model, batches_in_data(runner)
    allowed = allowed_error(runner.settings.context, has_metric, tolerance)
    allowed = max(allowed, exact_bound(reference, []))
    coverage = sweep_calls(model, get_call(model), found, allowed, seconds / 2)
    runner.settings.read_back()  # a fall-back to PyTorch would pass any sweep
    return coverage.described(total)


def _steps(script: ScriptRunner) -> Iterator[Case]:
    """From where the script is, and round again to there if it ends."""
    for count in itertools.count():
        if script.length is not None and count >= script.length:
            return
        step = record_step(script, lambda: script.advance(1))
        yield Case(f"step {script.finder.steps} of the script", [Call((step,), {})])
