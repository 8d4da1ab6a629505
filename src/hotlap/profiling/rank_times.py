"""The last pass under torchrun: data-parallel steps, with all the ranks together."""

import math

from hotlap.profiling.step_times import StepTimes
from hotlap.results.training import Ranks
from hotlap.runners import data_parallel
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.runners.stepper import Stepper
from hotlap.scripts.script_runner import ScriptRunner

_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 3.0, 5, 200


def time_with_ranks(runner: Stepper, team: Team, own: StepTimes, timeout: float | None) -> Ranks:
    """`own` are the steps that the leader has timed by now: of a workload, as one process alone."""
    if isinstance(runner, ScriptRunner):  # whose ranks have been together all along
        runner.dismiss() if team.leads else runner.follow()
        data_parallel.note_waiting(runner)
        return _time_together(runner, team, min(_MOST_STEPS, 4 * own.count), None)
    assert isinstance(runner, Runner)
    with team.joined(timeout):
        alone = own.step() if team.leads else None
        data_parallel.average_gradients(team, runner)
        rate = alone.samples / alone.seconds if alone else None
        return _time_together(runner, team, _MOST_STEPS, rate)


def _time_together(runner: Stepper, team: Team, most_steps: int, alone: float | None) -> Ranks:
    last = runner.advance(3 + runner.queue_depth()).each[-1]
    count = team.from_leader(min(max(math.ceil(_SECONDS / last), _FEWEST_STEPS), most_steps))
    times = StepTimes([runner.advance(count, phases=True)])
    phases = times.phases()
    assert phases
    return team.summarize(phases, times.waiting(), times.step().samples, alone)
