"""Entries in worker processes, each held to what the baseline computes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hotlap.errors import Rejected
from hotlap.knobs import registry
from hotlap.knobs.base import Role
from hotlap.knobs.execution.converted import Converted
from hotlap.processes.workers import Worker, WorkerFailed
from hotlap.results.schema import Risk
from hotlap.runners.evaluation import Evaluation, Undecided, check_metric
from hotlap.trials import verification
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.lanes import Lanes
from hotlap.trials.reference import (
    CHECKED_BATCHES,
    SHORT_RUN_SECONDS,
    SHORT_RUN_STEPS,
    Reference,
    Rounding,
)
from hotlap.trials.sweep import sweep
from hotlap.trials.trial import Trial
from hotlap.trials.verification import Check

# How many times as long the baseline is scored, once its samples have proved too few.
_MORE_SAMPLES = 3
_SWEEP_SECONDS = 4.0


class CheckedLanes(Lanes):
    evaluation: Evaluation | None = None
    guesses: Sequence[str] = ()
    recorded: Reference | None = None
    # How often the baseline has been scored, or found to have nothing to score.
    scorings = 0
    # The checks allow nothing for the baseline's own rounding, which has not been measured yet.
    _lacks_rounding = _is_hurried = False
    _tracks_loss: bool
    _scoring_seconds: float

    @property
    def reference(self) -> Reference:
        """What the variants are held to."""
        return self.recorded or self._record_reference()

    def score_baseline(self) -> None:
        """It waits until something is held to it, so that the first answer doesn't."""
        if not self.scorings:
            self._score_baseline(self._scoring_seconds)

    def _score_baseline(self, seconds: float) -> None:
        limit, reference = self._baseline_limit, self.reference
        self._say("Scoring the baseline")
        with self._trial(self.baseline, limit) as worker:
            worker.call(limit, Trial.advance)
            self.evaluation = worker.call(limit, verification.score, reference, None, seconds)
            worker.close()
        self.baseline.metric = self.evaluation.value if self.evaluation else None
        self.scorings += 1

    @property
    def checks_accuracy(self) -> bool:
        return self.evaluation is not None and self.evaluation.trained

    def risks(self, entry: Entry) -> set[Risk]:
        return registry.risks(entry.recipe, self.baseline.recipe, self._packed.spec.mode)

    def open(self, entry: Entry) -> None:
        self.close(entry)  # what is left of a worker that was killed while idle
        situation = self.description.situation
        if entry.other_target:
            entry.check = "another version of the code, so its outputs were not compared"
        elif reason := registry.why_unavailable(entry.recipe, situation):
            raise Stopped("unavailable", reason)
        is_unchecked = entry is not self.baseline and not entry.check
        checks_now = is_unchecked and not self._check_waits(entry)
        if is_unchecked:
            self._say(f"Starting {'and checking ' if checks_now else ''}{entry.name}")
        began, limit = self.now(), self._opening_limit(entry)
        with self._costing_one_row(entry), self._trial(entry, limit) as worker:
            if checks_now:
                self._check(entry, worker, limit)
            self._warm_up(entry, worker, limit)
        entry.opening_seconds.append(self.now() - began)

    def verify(self, entry: Entry) -> None:
        is_approximate = "approximate" in self.risks(entry)
        if not entry.check:
            if not self.has_room():
                self.close(entry)
            if self.recorded is None and self._is_hurried and self._packed.spec.mode == "train":
                strict = replace(self._record_reference(float64=False), rounding=Rounding(0.0, {}))
                self.recorded, self._lacks_rounding = strict, True
            elif self.recorded is None:
                self._record_reference()
            if is_approximate:
                self.score_baseline()
            with self._costing_one_row(entry):
                self._check_apart(entry)
        if is_approximate and self.checks_accuracy:
            self._score(entry)

    def _check_apart(self, entry: Entry) -> None:
        self._say(f"Checking {entry.name}")
        limit = self._opening_limit(entry)
        try:
            with self._trial(entry, limit, is_checker=True) as checker:
                self._check(entry, checker, limit)
                checker.close()
        except Rejected:
            if not self._lacks_rounding:
                raise
            self._record_reference()
            self._lacks_rounding = False
            self._check_apart(entry)

    def judge(self, entry: Entry) -> None:
        self.verify(entry)
        # In training only the starting weights can be scored, which seldom says anything.
        if self._reports_metric or "model-changing" in self.risks(entry):
            self.score_baseline()
            self._score(entry)
        if self._needs_sweep(entry):
            if not self.is_open(entry):
                self.open(entry)
            self._say(f"Sweeping more data through {entry.name}")
            limit = self._limit(entry, _SWEEP_SECONDS + 20 * self.step_seconds)
            given = self.reference, self.checks_accuracy, self.tolerance, _SWEEP_SECONDS
            with self._costing_one_row(entry):
                covered = self._lanes[entry].worker.call(limit, sweep, *given)
            entry.swept, entry.check = True, "; ".join(filter(None, [entry.check, covered]))

    def first_check_seconds(self) -> float:
        """A guess at what the first `verify` takes, which has the baseline to record."""
        if self.recorded:
            return 0.0
        steps = CHECKED_BATCHES
        if self._tracks_loss and self._packed.spec.mode == "train":
            steps = max(steps, min(SHORT_RUN_STEPS, int(SHORT_RUN_SECONDS / self.step_seconds)))
        passes = 2 + bool(self.description.job.script) - self._is_hurried
        scoring = 0.0 if self.scorings else self._scoring_seconds
        return 2 * self._opening_seconds + (passes * steps + 2) * self.step_seconds + scoring

    def judging_seconds(self, entry: Entry) -> float:
        """A guess at what `judge` has left to do, for a recipe that is verified."""
        seconds = (_SWEEP_SECONDS + 3 * self.step_seconds) * self._needs_sweep(entry)
        if not self._reports_metric or entry.judged:
            return seconds
        if not self.scorings:
            return seconds + self._scoring_seconds
        samples = len(self.evaluation.scores) if self.evaluation else 0
        return seconds + samples * self._pace.steady_per_sample / 2

    def _record_reference(self, float64: bool = True) -> Reference:
        """The float64 step needs twice the baseline's memory, and the checks can do without."""
        self._say("Recording the baseline's results")
        if not self.has_room():
            self.close(self.baseline)
        limit, record = self._baseline_limit, verification.record_reference
        float64 &= not self.description.situation.generating
        try:
            with self._trial(self.baseline, limit, is_checker=True) as worker:
                self.recorded = worker.call(limit, record, self._tracks_loss, float64)
                worker.close()
        except WorkerFailed as error:
            if not (error.out_of_memory and float64):
                raise
            return self._record_reference(float64=False)
        return self.recorded

    @property
    def _reports_metric(self) -> bool:
        return self._packed.spec.mode == "infer" and not self.description.job.script

    def _needs_sweep(self, entry: Entry) -> bool:
        is_converted = any(issubclass(k, Converted) for k in registry.switched_on(entry.recipe))
        return is_converted and self._packed.spec.mode == "infer" and not entry.swept

    def _check_waits(self, entry: Entry) -> bool:
        """Whether checking needs more of the baseline, or would leave the process unfit to time.

        Such a check costs a process of its own, which most of a search's trials never deserve.
        """
        situation, knobs = self.description.situation, registry.switched_on(entry.recipe)
        resized = entry.recipe.get("batch_size") != self.baseline.recipe.get("batch_size")
        return (
            self.recorded is None
            or self.recorded.draws_random
            or self._lacks_rounding
            # The check would fill the cache with samples that the trial takes for new ones.
            or registry.fills_cache(entry.recipe)
            or ("approximate" in self.risks(entry) and not self.scorings)
            or (resized and any(knob.fixes_shapes or knob.role is Role.ENGINE for knob in knobs))
            # Replayed steps would spoil a graph that a script keeps from one optimizer to the next.
            or (situation.is_script and situation.optimizers > 1)
        )

    def _score(self, entry: Entry) -> None:
        if entry.judged or self.evaluation is None:
            return
        if not self.is_open(entry):
            self.open(entry)
        with self._costing_one_row(entry):
            try:
                self._hold_to_metric(entry, self.evaluation)
            except Undecided:
                if self.evaluation.complete or self.scorings > 1:
                    raise
                self._score_baseline(_MORE_SAMPLES * self._scoring_seconds)
                self._hold_to_metric(entry, self.evaluation)
        entry.judged = True

    def _hold_to_metric(self, entry: Entry, expected: Evaluation) -> None:
        self._say(f"Scoring {entry.name}")
        limit = self._limit(entry, len(expected.scores) * self._pace.steady_per_sample)
        worker, reference = self._lanes[entry].worker, self.reference
        ours = worker.call(limit, verification.score, reference, expected.batches, math.inf)
        entry.metric = ours.value if ours else None
        if self.checks_accuracy and self._kind_of_check(entry) != "changed":
            if ours is None:
                raise Rejected("its outputs no longer fit the metric")
            is_approximate = "approximate" in self.risks(entry)
            entry.check += "; " + check_metric(ours, expected, self.tolerance, is_approximate)

    def _kind_of_check(self, entry: Entry) -> Check:
        changes = [registry.model_changes(each.recipe) for each in (entry, self.baseline)]
        if entry.other_target or changes[0] != changes[1]:
            return "changed"
        return "approximate" if "approximate" in self.risks(entry) else "exact"

    def _check(self, entry: Entry, worker: Worker[Trial], limit: float) -> None:
        kind = self._kind_of_check(entry)
        is_judged = bool(self.checks_accuracy and self.evaluation and self.evaluation.is_sole_judge)
        given = self.reference, kind, self.tolerance, is_judged
        try:
            entry.check = worker.call(limit, verification.check, *given)
        except Rejected:
            entry.changed_texts = worker.call(limit, verification.changed_texts)
            raise
        entry.changed_texts = worker.call(limit, verification.changed_texts)
        if kind == "approximate" and not (self.checks_accuracy or self.reference.generates):
            entry.check += "; accuracy was not checked"
