"""Spreading what it costs to start an epoch's workers over all the steps of the epoch.

A block is far shorter than most epochs, so it would seldom see a start, and then be ruined by it.
"""

import itertools
import time
from functools import cached_property
from statistics import median
from typing import Any

from torch.utils.data import DataLoader

from hotlap.data.loaders.streams import has_indices
from hotlap.data.sources import reconfigured
from hotlap.machine.flags import seeded
from hotlap.runners.stepper import STEP_START, Stepper, Steps

_MOST_TRIES = 3
_ENOUGH_SECONDS = 0.15


class EpochStarts:
    def __init__(self, runner: Stepper) -> None:
        self._runner = runner

    def block(self, untimed: int, count: int) -> tuple[Steps, Steps]:
        """The untimed steps, and the timed ones with their share of a start, whatever they met."""
        runner, epoch = self._runner, self._runner.epoch_steps()
        is_partial = bool(epoch and count % epoch and runner.queue_depth())
        start_seconds = self._start_seconds if is_partial else 0.0
        settling = runner.advance(untimed)
        before = runner.epochs_begun()
        steps = runner.advance(count)
        if epoch and is_partial:
            # A script that is run again counts from zero, and does so outside the timed steps.
            met = max(runner.epochs_begun() - before, 0)
            charge(steps, start_seconds, met, epoch)
        return settling, steps

    @cached_property
    def _start_seconds(self) -> float:
        assert isinstance(self._runner.data, DataLoader)
        return start_seconds(self._runner.data)


def charge(steps: Steps, start_seconds: float, met: int, epoch: int) -> None:
    """A start takes the place of one usual wait for a batch. Only waiting can be given back."""
    count = len(steps.each)
    usual = max(steps.waited - met * start_seconds, 0.0) / max(count - met, 1)
    seconds = max(max(start_seconds - usual, 0.0) * (count / epoch - met), -steps.waited)
    steps.seconds += seconds
    steps.waited += seconds
    if STEP_START in steps.phases:
        steps.phases[STEP_START] += seconds


def start_seconds(loader: DataLoader[Any]) -> float:
    """The wait for an epoch's first batch, and for its workers to end, in an epoch of one batch."""
    with seeded(0):
        if is_indexed := has_indices(loader):
            name = "batch_sampler" if loader._auto_collation else "sampler"
            loader = reconfigured(
                loader, **{name: list(itertools.islice(loader._index_sampler, 1))}
            )
        else:
            loader = reconfigured(loader)
        if loader.persistent_workers:
            next(iter(loader), None)  # only the first epoch starts them
        times: list[float] = []
        while len(times) < _MOST_TRIES and sum(times) < _ENOUGH_SECONDS:
            began = time.perf_counter()
            batches = iter(loader)
            list(itertools.islice(batches, 2 if is_indexed else 1))
            times.append(time.perf_counter() - began)
            del batches
    return median(times)
