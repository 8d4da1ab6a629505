"""A worker process for each open entry: starting it, timing its blocks, and how long to wait."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hotlap.errors import HotlapError, Rejected, Unavailable
from hotlap.knobs import registry
from hotlap.processes.hangs import FIRST_CALL_SECONDS, patience
from hotlap.processes.workers import Worker, WorkerFailed, Workers
from hotlap.runners.blocks import BLOCK_SECONDS, BlockPlan
from hotlap.runners.startup import Description
from hotlap.runners.stepper import Steps
from hotlap.targets.packing import PackedJob
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.trial import Pace, TooSlow, Trial

_MOST_RECOMPILED_BLOCKS = 12


@dataclass
class _Lane:
    worker: Worker[Trial]
    plan: BlockPlan


class Lanes:
    # Known once the baseline has started.
    description: Description
    _pace: Pace
    _opening_seconds = 0.0

    def __init__(
        self,
        workers: Workers,
        packed: PackedJob,
        baseline: Entry,
        tolerance: float,
        timeout: float | None,
        say: Callable[[str], None],
    ) -> None:
        self.baseline, self.tolerance = baseline, tolerance
        self._workers, self._timeout, self._say = workers, timeout, say
        self._packed = replace(packed, tolerance=tolerance)
        self._lanes: dict[Entry, _Lane] = {}
        self._largest_bytes = 0

    @property
    def deadline(self) -> float:
        return self._workers.deadline

    @deadline.setter
    def deadline(self, moment: float) -> None:
        self._workers.deadline = moment

    def now(self) -> float:
        return time.monotonic()

    @property
    def step_seconds(self) -> float:
        return self._pace.steady_per_sample * self.description.job.batch_size

    def has_room(self) -> bool:
        # One more worker, and the working memory of whichever is running.
        return self._workers.spare_memory() > 2 * self._largest_bytes

    def is_open(self, entry: Entry) -> bool:
        return entry in self._lanes and self._lanes[entry].worker.is_alive()

    def run_block(self, entry: Entry) -> Steps:
        lane, length = self._lanes[entry], self.baseline.length
        epochs = length.epochs if length else 1.0
        with self._costing_one_row(entry):
            for _ in range(_MOST_RECOMPILED_BLOCKS):
                untimed, timed = lane.plan.untimed_steps(), lane.plan.timed_steps()
                limit = self._limit(entry, (untimed + timed) * lane.plan.step_seconds)
                block, compiling = lane.worker.call(limit, Trial.run_block, untimed, timed, epochs)
                if not compiling:
                    lane.plan.learn(block)
                    entry.filling_factor = block.first_epoch_seconds / block.seconds or 1.0
                    return block
                if len(entry.opening_seconds) <= 1:  # later processes find it cached
                    entry.recompile_seconds += compiling
            raise HotlapError("it compiles again in every block, so it has no steady speed")

    def inspect(self, entry: Entry) -> None:
        worker, plan = self._lanes[entry].worker, self._lanes[entry].plan
        untimed, timed = plan.untimed_steps(), plan.timed_steps()
        limit = self._limit(entry, (untimed + timed) * plan.step_seconds)
        with self._costing_one_row(entry):
            peak, entry.effects, entry.footprint, entry.phase_block = worker.call(
                limit, Trial.inspect, untimed, timed
            )
        entry.peak_bytes = max(entry.peak_bytes or 0, peak)
        on_cpu = self.description.situation.device == "cpu"
        self._largest_bytes = max(self._largest_bytes, peak if on_cpu else worker.held_bytes())

    def close(self, entry: Entry) -> None:
        if lane := self._lanes.pop(entry, None):
            lane.worker.close()

    def _warm_up(self, entry: Entry, worker: Worker[Trial], limit: float) -> None:
        warmed = worker.call(limit, Trial.warm_up)
        entry.first_steps.append((warmed.seconds_so_far, warmed.samples_so_far))
        entry.setup_seconds.append(warmed.setup_seconds)
        # A GPU's queue is empty when a block starts, which longer blocks make up for.
        device = registry.under(entry.recipe, self.description.situation).device
        seconds = BLOCK_SECONDS * (1 if device == "cpu" else 4)
        self._lanes[entry] = _Lane(worker, BlockPlan(warmed, seconds))

    @contextmanager
    def _trial(
        self, entry: Entry, limit: float, is_checker: bool = False, confines: bool = False
    ) -> Iterator[Worker[Trial]]:
        """A new worker, which is ended if the block fails."""
        packed, scratch = self._packed, self._workers.scratch
        if entry.other_target:  # whose exports are its own
            packed, scratch = entry.other_target, scratch / "against"
            scratch.mkdir(exist_ok=True)
        pace = (
            None
            if entry is self.baseline and (is_checker or not self._opening_seconds)
            else self._pace
        )
        confines |= registry.fills_cache(entry.recipe) and not is_checker
        worker = self._workers.start(
            limit, Trial, packed, entry.recipe, scratch, pace, is_checker, confines
        )
        try:
            yield worker
        except HotlapError:
            worker.close()
            raise

    @property
    def _baseline_limit(self) -> float:
        """Nothing tells how long its set-up should take, and some calls take many steps."""
        return max(self._timeout or 0.0, FIRST_CALL_SECONDS)

    def _opening_limit(self, entry: Entry) -> float:
        if entry.other_target or (entry is self.baseline and not self._opening_seconds):
            return self._baseline_limit
        return self._limit(entry, self._opening_seconds + 12 * self.step_seconds)

    def _limit(self, entry: Entry, expected_seconds: float) -> float:
        situation = self.description.situation
        preparing = sum(
            k.preparation_seconds(situation) for k in registry.switched_on(entry.recipe)
        )
        return self._timeout or patience(expected_seconds + preparing, situation.is_script)

    @contextmanager
    def _costing_one_row(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except HotlapError as error:
            self.close(entry)
            out_of_memory = isinstance(error, WorkerFailed) and error.out_of_memory
            if entry is self.baseline and not out_of_memory:
                raise
            raise _stopped_by(error, out_of_memory) from None


def _stopped_by(error: HotlapError, out_of_memory: bool) -> Stopped:
    if isinstance(error, Unavailable):
        return Stopped("unavailable", str(error))
    if isinstance(error, Rejected):
        return Stopped("rejected", str(error))
    if isinstance(error, TooSlow):
        return Stopped("slower", str(error))
    reason = error.placed_reason if isinstance(error, WorkerFailed) else str(error)
    return Stopped("failed", f"out of memory: {reason}" if out_of_memory else reason, out_of_memory)
