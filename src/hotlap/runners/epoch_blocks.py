"""A block that stands for the whole job, where a knob gains only after the first epoch.

It times some steps on new samples and some on samples that came before, and weighs the two as the
job's epochs do. So the statistics and the search see a block like any other.
"""

import math
from dataclasses import replace
from statistics import median

from hotlap.data.sources import epoch_length
from hotlap.runners.confinement import Confinement
from hotlap.runners.epoch_starts import EpochStarts
from hotlap.runners.stepper import Stepper, Steps

_MOST_TRIES = 3


class EpochBlocks:
    def __init__(self, runner: Stepper) -> None:
        self._runner, self._starts = runner, EpochStarts(runner)
        self._fillings: list[Steps] = []
        self._first_confinement: Confinement | None = None
        # How many times as long as the job's mean step one of the first epoch takes.
        self._slowness = math.inf
        self._cached_share = 1.0

    def block(
        self, untimed: int, count: int, epochs: float, usual_per_sample: float
    ) -> tuple[Steps, Steps]:
        """The untimed steps and the timed ones. `usual_per_sample` is the baseline's pace."""
        runner = self._runner
        if runner.confinement() is None:
            return self._starts.block(untimed, count)
        # What was asked for before the change of samples is still in the workers' queue.
        untimed = max(untimed, runner.queue_depth())
        filling = self._time_filling(count)
        settling, later = self._time_later(untimed, count)
        if filling is None and self._fillings:  # the data has no new samples left
            middle = median(map(_per_sample, self._fillings))
            filling = min(self._fillings, key=lambda each: abs(_per_sample(each) - middle))
        filling = filling or _scaled(later, max(1.0, usual_per_sample / _per_sample(later)))
        if (confinement := runner.confinement()) and confinement is self._first_confinement:
            batches = epoch_length(runner.data or ()) or 1
            growth = max(1.0, batches / max(confinement.new_batches, 1))
            samples = batches * later.samples / len(later.each)
            shares = (knob.cached_share(growth, samples) for knob in runner.settings.knobs)
            self._cached_share = min(shares, default=1.0)
        steps = whole_job(filling, later, epochs, self._cached_share)
        self._slowness = _per_sample(filling) / _per_sample(steps)
        return settling, steps

    def _time_filling(self, count: int) -> Steps | None:
        runner, confinement = self._runner, self._runner.confinement()
        self._first_confinement = self._first_confinement or confinement
        # Workers deliver in bursts, so only whole rounds of them show their pace.
        depth = runner.queue_depth()
        burst = max(depth, runner.cycle())
        count = burst * max(1, round(count / self._slowness / burst))
        # A script that is run again has a new data set, but the knob may know its samples.
        if confinement is None or confinement is not self._first_confinement:
            return None
        if confinement.unseen_batches < count + depth:
            return None
        # A framework may hold a batch in hand, which then is of the other kind.
        lag = depth + runner.batches_in_hand() if confinement.repeats else depth
        confinement.repeats, misses = False, confinement.misses
        steps = self._starts.block(lag, count)[1]
        if runner.confinement() is not confinement or confinement.misses > misses + depth:
            return None
        self._fillings.append(steps)
        return steps

    def _time_later(self, untimed: int, count: int) -> tuple[Steps, Steps]:
        runner = self._runner
        for _ in range(_MOST_TRIES):
            confinement = runner.confinement()
            if confinement is None:
                return self._starts.block(untimed, count)
            lag = 0 if confinement.repeats else runner.queue_depth() + runner.batches_in_hand()
            confinement.repeats = True
            settling, steps = self._starts.block(untimed + lag, count)
            if runner.confinement() is confinement:  # else the script began again, with no cache
                break
        return settling, steps


def whole_job(filling: Steps, later: Steps, epochs: float, cached_share: float) -> Steps:
    """`later`'s steps, each taking the job's mean time. What a cache can't hold stays slow."""
    first = _scaled(filling, later.samples / filling.samples)
    hits = cached_share * (1 - 1 / max(epochs, 1.0))

    def mean(cold: float, warm: float, share: float = hits) -> float:
        return (1 - share) * cold + share * warm

    steps = _scaled(later, mean(first.seconds, later.seconds) / later.seconds)
    steps.waited = mean(first.waited, later.waited)
    steps.phases = {
        phase: mean(first.phases.get(phase, 0.0), later.phases.get(phase, 0.0))
        for phase in first.phases | later.phases
    }
    steps.first_epoch_seconds = first.seconds
    steps.later_epoch_seconds = mean(first.seconds, later.seconds, cached_share)
    steps.cached_samples = cached_share * later.samples
    return steps


def _scaled(steps: Steps, factor: float) -> Steps:
    return replace(
        steps,
        seconds=steps.seconds * factor,
        waited=steps.waited * factor,
        each=[seconds * factor for seconds in steps.each],
        phases={phase: seconds * factor for phase, seconds in steps.phases.items()},
    )


def _per_sample(steps: Steps) -> float:
    return steps.seconds / max(steps.samples, 1)
