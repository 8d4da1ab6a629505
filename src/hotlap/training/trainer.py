"""Epochs of the runner's own step, with the held-out metric after each."""

import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hotlap.data import sources
from hotlap.errors import BadInput, HotlapError
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.profiling.step_times import StepTimes
from hotlap.pytorch.calls import calling
from hotlap.results.training import Epoch, Plan, Score
from hotlap.runners.evaluation import evaluate
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.runners.startup import blaming_shape_option
from hotlap.training.schedules import SCHEDULES
from hotlap.training.shares import held_out_share, training_share

DRY_RUN_STEPS = 2
_CHUNK_SECONDS = 0.3
# A GradScaler skips such steps, and may recover.
_BAD_LOSSES_WITH_SCALER = 10

# Told the steps done in this epoch, how many it has if that is known, and the mean loss so far.
OnSteps = Callable[[int, int | None, float], None]


class Trainer:
    def __init__(self, runner: Runner, plan: Plan, seed: int, team: Team | None = None) -> None:
        assert runner.optimizer
        if isinstance(runner.data, sources.Replayable) and plan.epochs > 1:
            raise BadInput("a generator lasts for one epoch only: give a DataLoader or a list")
        self._runner, self._plan, self._seed, self._team = runner, plan, seed, team or Team()
        self._optimizer = runner.optimizer
        self.full_rates = [float(group["lr"]) for group in runner.optimizer.param_groups]
        self.last_score: Score | None = None
        self.times = StepTimes()  # of the last epoch, on this rank

    def score(self) -> Score | None:
        """Of the plain model, which is what the checkpoint gives."""
        runner, held_out = self._runner, self._runner.workload.val_data
        if held_out is None:
            return None
        self._team.share_buffers(runner.model)
        with seeded(0), calling(runner.model, None), blaming_shape_option(runner.origin):
            share = held_out_share(sources.as_batches(held_out, shuffle=False), self._team)
            most = DRY_RUN_STEPS if self._plan.dry_run else sys.maxsize
            parts = self._team.gather(evaluate(runner, most_batches=most, source=share))
        found = [part for part in parts if part]
        score = found[0].joined(found[1:]).score() if found else None
        # JSON has no NaN, so a result that held one could not be read again.
        self.last_score = score if score and math.isfinite(score.value + score.error) else None
        return self.last_score

    def run_epoch(self, epoch: int, on_steps: OnSteps = lambda *_: None) -> Epoch:
        """`epoch` counts from zero."""
        runner, began = self._runner, time.perf_counter()
        devices.reset_peak_memory(runner.device)
        share, length = training_share(runner.data, self._team, self._seed, epoch)
        if self._plan.dry_run:
            share = itertools.islice(share, DRY_RUN_STEPS)
        counts: deque[int] = deque()
        runner.take_batches_from(self._scheduled(share, epoch, length, counts))
        self.times, chunk = StepTimes(), 1
        samples, counted, loss_sum, bad_losses = 0, 0, 0.0, 0
        while True:
            with blaming_shape_option(runner.origin):
                steps = runner.advance(chunk, phases=not runner.context.hides_phases)
            if not steps.each:
                break
            for number, loss in enumerate(map(float, steps.losses), self.times.count + 1):
                count = counts.popleft()
                samples += count
                bad_losses = 0 if math.isfinite(loss) else bad_losses + 1
                if not bad_losses:
                    counted, loss_sum = counted + count, loss_sum + count * loss
                elif not runner.context.scaler.is_enabled() or bad_losses > _BAD_LOSSES_WITH_SCALER:
                    raise _diverged(f"the loss is {loss} at step {number} of epoch {epoch + 1}")
            self.times.add(steps)
            on_steps(self.times.count, length, loss_sum / max(counted, 1))
            chunk = max(1, min(4 * chunk, int(_CHUNK_SECONDS * len(steps.each) / steps.seconds)))
        if not self.times.count:
            raise BadInput("the data gives no batches")
        if not all(parameter.isfinite().all() for parameter in runner.model.parameters()):
            raise _diverged(f"some weights are NaN or infinite after epoch {epoch + 1}")
        everyone = self._team.gather((samples, counted, loss_sum))
        samples, counted, loss_sum = map(sum, zip(*everyone, strict=True))
        seconds, peak = time.perf_counter() - began, devices.peak_memory(runner.device)
        score = self.score()
        return Epoch(
            seconds=seconds,
            samples=samples,
            steps=self.times.count,
            samples_per_second=samples / seconds,
            loss=loss_sum / max(counted, 1),
            metric=score.value if score else None,
            learning_rate=float(self._optimizer.param_groups[0]["lr"]),
            phases=self.times.phases(),
            peak_bytes=peak,
            scoring_seconds=time.perf_counter() - began - seconds,
        )

    @contextmanager
    def keeping_rates(self) -> Iterator[None]:
        """Or a second run with the same optimizer would start where this one's schedule ends."""
        try:
            yield
        finally:
            self._set_rates(1.0)

    def _set_rates(self, share: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self.full_rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate * share)
            else:
                group["lr"] = rate * share

    def _scheduled(
        self, share: Iterator[tuple[Any, float]], epoch: int, length: int | None, counts: deque[int]
    ) -> Iterator[Any]:
        """The batches. Before each, its learning rate and the weight of its loss are set."""
        schedule = SCHEDULES[self._plan.schedule]
        for step, (batch, weight) in enumerate(share):
            done = (epoch + (min(step / length, 1) if length else 0)) / self._plan.epochs
            self._set_rates(schedule(done))
            self._runner.loss_weight = weight
            counts.append(self._runner.count_samples(batch) if weight else 0)
            yield batch


def _diverged(what: str) -> HotlapError:
    return HotlapError(f"training diverged: {what}. A lower --lr may help")
