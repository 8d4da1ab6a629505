"""A training run from start to end: its record, its checkpoints, and resuming from one."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hotlap.errors import BadInput, HotlapError, one_line
from hotlap.machine.flags import seed_everything
from hotlap.recipe import Value
from hotlap.report.progress import Progress
from hotlap.report.training import epoch_line
from hotlap.results.folder import from_json, to_json
from hotlap.results.schema import Training, timestamp
from hotlap.results.training import Plan
from hotlap.runners import data_parallel
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.runners.startup import describe
from hotlap.training import state, window
from hotlap.training.qat import Qat
from hotlap.training.trainer import Trainer


@dataclass
class TrainingJob:
    runner: Runner
    recipe: Mapping[str, Value]
    plan: Plan
    seed: int
    team: Team
    folder: Path
    # The target's options, which a resumed run takes over.
    options: dict[str, Any]
    progress: Progress
    on_change: Callable[[Training], None]
    # Whether the user chose the learning rate.
    has_own_rate: bool

    def run(
        self, checkpoint: dict[str, Any] | None, profiler: str | None, notes: list[str]
    ) -> Training:
        runner, team = self.runner, self.team
        seed_everything(self.seed)
        record = self._new_record(notes)
        if not checkpoint and (profiler or self.plan.qat):
            self.on_change(record)  # files without a record would make the folder a stranger's
        self._qat = self._begin_qat(checkpoint, record) if self.plan.qat else None
        trainer = Trainer(runner, self.plan, self.seed, team)
        if profiler and team.leads:
            self.progress("Profiling a few steps")
            file, record.operators = window.profile_window(runner, profiler, self.folder)
            record.files.append(file)
        alone = window.speed_alone(runner) if team.size > 1 and team.leads else 0.0
        if checkpoint:
            self._resume(checkpoint, trainer, record)
        data_parallel.average_gradients(team, runner)
        if not checkpoint:
            self.progress("Scoring before training")
            record.initial = trainer.score()
        self.on_change(record)
        with trainer.keeping_rates(), self._qat.rounding() if self._qat else nullcontext():
            for epoch in range(len(record.epochs), 1 if self.plan.dry_run else self.plan.epochs):
                self._run_epoch(epoch, trainer, record, alone)
        if record.epochs and trainer.times.count:
            try:
                record.effects = runner.settings.read_back()
            except HotlapError as error:  # the weights are right, only slower to come by
                record.notes.append(f"{error}.")
        if team.leads and not self.plan.dry_run:
            state.write_weights(self.folder, state.state_of(runner)["model"])
            record.files.append(state.WEIGHTS)
        if self._qat and team.leads:
            self.progress("Saving and scoring the int8 model")
            record.models[2:] = [self._qat.finish()]
        record.files += [name for m in record.models if m.artifact for name in m.artifact.files]
        record.files = list(dict.fromkeys(record.files))
        return record

    def _begin_qat(self, checkpoint: dict[str, Any] | None, record: Training) -> Qat:
        runner, team = self.runner, self.team
        qat = Qat(runner, self.folder, score=not self.plan.dry_run)
        if checkpoint:
            qat.restore(checkpoint["qat"])
            record.models = saved_record(checkpoint).models
        else:
            if team.leads:
                self.progress("Saving and scoring the float and the post-training int8 model")
                record.models = qat.begin()
            qat.restore(team.from_leader(qat.state()))
            if not self.has_own_rate:
                qat.lower_rate()
        if not qat.fine_tunes:
            record.notes.append(
                "--qat is for fine-tuning, but the model began no better than chance, and so are "
                "the float and post-training files. Give it trained --weights."
            )
        return qat

    def _run_epoch(self, epoch: int, trainer: Trainer, record: Training, alone: float) -> None:
        title = f"Epoch {epoch + 1} of {self.plan.epochs}"

        def on_steps(done: int, total: int | None, loss: float) -> None:
            self.progress.bar(f"{title}, loss {loss:.3f}", done, total)

        row = trainer.run_epoch(epoch, on_steps)
        record.epochs.append(row)
        record.metric, record.score = row.metric, trainer.last_score
        record.seconds_to_target = _seconds_to_target(record)
        if self.team.size > 1 and row.phases:
            samples = row.samples / row.steps / self.team.size
            record.ranks = self.team.summarize(row.phases, trainer.times.waiting(), samples, alone)
        if self.team.leads and not self.plan.dry_run:
            if state.CHECKPOINT not in record.files:
                record.files.append(state.CHECKPOINT)
            extras: dict[str, Any] = {"full_rates": trainer.full_rates, "options": self.options}
            extras |= {"qat": self._qat.state()} if self._qat else {}
            content = state.state_of(self.runner) | extras | {"result": to_json(record)}
            state.write_checkpoint(self.folder, content)
        self.on_change(record)
        self.progress.line(f"{title}: {epoch_line(row, record.score)}")

    def _new_record(self, notes: list[str]) -> Training:
        runner = self.runner
        assert runner.optimizer
        first = runner.next_batch()
        described = describe(runner, runner.count_samples(first), self.seed)
        return Training(
            started=timestamp(),
            environment=described.environment,
            job=described.job,
            notes=notes,
            recipe=dict(self.recipe),
            plan=self.plan,
            optimizer=type(runner.optimizer).__name__,
            classes=list(runner.origin.classes),
        )

    def _resume(self, checkpoint: dict[str, Any], trainer: Trainer, record: Training) -> None:
        before = saved_record(checkpoint)
        try:
            if before.optimizer != record.optimizer:
                raise ValueError(f"it was trained with {before.optimizer}, not {record.optimizer}")
            state.restore(self.runner, checkpoint)
        except (RuntimeError, ValueError, KeyError) as error:
            raise BadInput(f"the checkpoint doesn't fit this workload: {one_line(error)}") from None
        trainer.full_rates = checkpoint["full_rates"]
        for name in ("started", "initial", "epochs", "metric", "score", "ranks"):
            setattr(record, name, getattr(before, name))
        record.operators = record.operators or before.operators
        record.files += [name for name in before.files if (self.folder / name).exists()]
        record.seconds_to_target = _seconds_to_target(record)
        record.notes.append(f"Resumed after epoch {len(before.epochs)}.")


def saved_record(checkpoint: dict[str, Any]) -> Training:
    record = from_json(checkpoint["result"], state.CHECKPOINT)
    assert isinstance(record, Training)
    return record


def continued(plan: Plan, changes: Mapping[str, Any]) -> Plan:
    return msgspec.structs.replace(plan, **{k: v for k, v in changes.items() if v is not None})


def _seconds_to_target(record: Training) -> float | None:
    target, seconds = record.plan.target_accuracy, 0.0
    if target is None:
        return None
    if record.initial and record.initial.value >= target:
        return 0.0
    for epoch in record.epochs:
        seconds += epoch.seconds
        if epoch.metric is not None and epoch.metric >= target:
            return seconds
    return None
