"""The real executor: it starts the baseline, and times, trains and saves the entries."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.knobs import registry
from hotlap.knobs.recording import OperatorTimes, Recording
from hotlap.processes.hangs import FIRST_CALL_SECONDS
from hotlap.processes.workers import WorkerFailed
from hotlap.profiling.step_times import StepTimes
from hotlap.results.models import Artifact
from hotlap.results.training import Plan
from hotlap.scripts.landmarks import Landmarks
from hotlap.trials import verification
from hotlap.trials.checked_lanes import CheckedLanes
from hotlap.trials.entry import SLOW_STEP_SECONDS, Entry, Length
from hotlap.trials.full_training import FullTraining
from hotlap.trials.trial import Trial

# With such steps, a search counts each one that it takes.
_VERY_SLOW_STEP_SECONDS = 1.0
# The most time for watching the baseline's first steps, and its most as a share of a budget.
_PACE_SECONDS, _PACE_SHARE = 8.0, 0.04


class ProcessBench(CheckedLanes):
    landmarks: Landmarks | None = None

    def begin(self, approximate: bool, scoring_seconds: float, budget: float | None = None) -> None:
        """Start the baseline, and learn its pace.

        A search has a `budget`. It needs the recording in which knobs find their opportunities,
        and leaves all that the checks need until there is something to check.
        """
        self._say("Starting the baseline")
        self._tracks_loss, self._scoring_seconds = approximate, scoring_seconds
        baseline, limit, began = self.baseline, self._baseline_limit, self.now()
        patience = min(_PACE_SECONDS, (budget or math.inf) * _PACE_SHARE)
        with self._trial(baseline, limit) as worker:
            self.description = worker.call(limit, Trial.describe)
            starting = self.now() - began
            self._pace = worker.call(limit, Trial.find_pace, patience)
            self.landmarks = worker.call(limit, verification.landmarks)
            self.scorings = int(not worker.call(limit, Trial.has_held_out_data))
            self._warm_up(baseline, worker, limit)
            self.guesses = worker.call(limit, verification.guesses)
            job, steps = self.description.job, worker.call(limit, Trial.job_steps)
            epoch = worker.call(limit, Trial.epoch_steps)
            baseline.length = Length(steps, epoch, job.batch_size, job.mode == "train")
        self._opening_seconds = starting + self.step_seconds
        baseline.opening_seconds.append(self._opening_seconds)
        blocks = 1 if self.step_seconds > SLOW_STEP_SECONDS else 3
        self._is_hurried = bool(budget) and self.step_seconds > _VERY_SLOW_STEP_SECONDS
        if self._is_hurried and not self.description.situation.workers:
            baseline.lone_blocks = [worker.call(limit, Trial.last_step)]
        else:
            baseline.lone_blocks = [self.run_block(baseline) for _ in range(blocks)]
        self.inspect(baseline)
        operators = OperatorTimes()
        if budget:
            try:
                operators = worker.call(limit, Trial.time_operators)
            except WorkerFailed:  # without them, candidates are only tried in a worse order
                self.close(baseline)
        else:
            self._record_reference()
        times = StepTimes(baseline.lone_blocks)
        if baseline.phase_block:
            times.add_phases(baseline.phase_block)
        phases = times.phases()
        assert phases
        recording = Recording(times.step(), phases, operators, self._pace.chores)
        situation = replace(self.description.situation, recording=recording)
        self.description = replace(self.description, situation=situation)

    @property
    def job_steps(self) -> int | None:
        return self.baseline.length.steps if self.baseline.length else None

    def time_validation(self, entries: list[Entry]) -> None:
        """For the estimate of the whole job. Where the baseline has none, nor have the others."""
        for entry in [self.baseline, *entries] if self.validation_timing_seconds() else []:
            self._say(f"Timing the validation of {entry.name}")
            limit = self._opening_limit(entry)
            # A script may not bear its epochs being cut short, which costs only this figure.
            with suppress(HotlapError), self._trial(entry, limit, confines=True) as worker:
                epochs = 2 if registry.fills_cache(entry.recipe) else 1
                entry.validation = worker.call(limit, Trial.time_validation, epochs)
                worker.close()
            if not any(self.baseline.validation or ()):
                return

    def validation_timing_seconds(self) -> float:
        """A guess, for one entry. It is zero where there is nothing to time."""
        length, job = self.baseline.length, self.description.job
        if not (job.script and length and length.trains and length.epochs > 1 and length.steps):
            return 0.0
        return self.baseline.opening_seconds[-1] + 12 * self.step_seconds

    def train(self, entry: Entry, plan: Plan) -> Iterator[None]:
        """Train it to the end in a fresh process, yielding after each epoch."""
        limit, scratch = self._timeout or math.inf, self._workers.scratch
        with self._costing_one_row(entry):
            worker = self._workers.start(
                limit, FullTraining, self._packed, entry.recipe, scratch, self.reference, plan
            )
            try:
                for epoch in range(1, plan.epochs + 1):
                    self._say(f"Training {entry.name}: epoch {epoch} of {plan.epochs}")
                    entry.trained = worker.call(limit, FullTraining.run_epoch)
                    entry.metric = entry.trained.score.value if entry.trained.score else None
                    yield
            finally:
                worker.close()

    def for_inference(self, baseline: Entry, batch_size: int) -> "ProcessBench":
        """Another bench, not yet begun, for the same target. This one's workers must be closed."""
        spec = replace(self._packed.spec, mode="infer", batch_size=batch_size)
        packed = replace(self._packed, spec=spec)
        return ProcessBench(
            self._workers, packed, baseline, self.tolerance, self._timeout, self._say
        )

    def save(self, entry: Entry, folder: Path) -> Artifact:
        limit, reference = self._timeout or FIRST_CALL_SECONDS, self.reference
        with self._trial(entry, limit) as worker:
            kind = self._kind_of_check(entry)
            artifact = worker.call(limit, verification.save, reference, folder, kind)
            worker.close()
        return artifact
