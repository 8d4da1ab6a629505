"""One variant, inside its worker process."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import torch

from hotlap.calls import is_compiled_module, rehearsing
from hotlap.closeness import LOOSE_OUTPUT_BOUND
from hotlap.data import batches
from hotlap.errors import HotlapError
from hotlap.knobs.dead_taps import meets_tiny_maps
from hotlap.machine import devices
from hotlap.recipe import Value
from hotlap.results.models import Artifact, Footprint
from hotlap.runners.artifact import model_calls, save_artifact
from hotlap.runners.blocks import Warmed
from hotlap.runners.evaluation import Evaluation, evaluate
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner
from hotlap.runners.startup import Description, blaming_shape_option, describe
from hotlap.runners.stepper import Steps
from hotlap.scripts.edits import Landmarks, landmarks_of
from hotlap.scripts.replay import replaying
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.scripts.starting import start_runner
from hotlap.targets.parcel import Parcel
from hotlap.tensors import snapshot, tensors_in
from hotlap.trials import checks
from hotlap.trials.draws import draw_in_logical_order
from hotlap.trials.reference import CHECKED_BATCHES, OnStep, Reference, record, record_script

_BASELINE_WARM_STEPS = 12
_BASELINE_WARM_SECONDS = 8.0
_HOPELESS_RATIO = 8
_WORTH_CUTTING_SECONDS = 0.25

Check = Literal["exact", "approximate", "changed"]


class TooSlow(HotlapError):
    """So much slower than the baseline that timing it properly would waste the run."""


@dataclass(frozen=True)
class Pace:
    """How the baseline's first steps went."""

    first_per_sample: list[float]
    steady_per_sample: float
    slow_steps: int


class Inspection(NamedTuple):
    peak_bytes: int
    effects: dict[str, str]
    footprint: Footprint | None
    # Where the timed blocks don't have the phases.
    phase_block: Steps | None


class Trial:
    def __init__(
        self,
        parcel: Parcel,
        recipe: Mapping[str, Value],
        scratch: Path,
        pace: Pace | None = None,
        matching_draws: bool = False,
    ) -> None:
        if matching_draws:
            draw_in_logical_order()
        self.runner = start_runner(parcel, recipe, scratch, matching_draws)
        self._seed, self._scratch, self._pace = parcel.spec.seed, scratch, pace
        self._first: list[tuple[float, int]] = []
        self._slow_calls = max((knob.slow_calls for knob in self.runner.settings.knobs), default=1)
        self._compilations = self._hopeless_steps = 0

    def record_reference(self, short_run: bool, float64: bool) -> tuple[Reference, Description]:
        runner, folder = self.runner, self._scratch / "reference"
        if isinstance(runner, ScriptRunner):
            reference = record_script(runner, folder, short_run, float64, self._advance)
        else:
            with blaming_shape_option(runner.origin):
                reference = record(runner, folder, short_run, float64, self._note_step)
        return reference, describe(self.runner, self._first[0][1], self._seed)

    def find_pace(self) -> Pace:
        """Run the baseline well past any slow first calls, to learn how many there are."""
        while len(self._first) < _BASELINE_WARM_STEPS and (
            sum(seconds for seconds, _ in self._first) < _BASELINE_WARM_SECONDS
        ):
            self._advance()
        times = [seconds for seconds, _ in self._first]
        slow = next((i for i, seconds in enumerate(times) if seconds < 2 * median(times[-3:])), 0)
        per_sample = [seconds / max(samples, 1) for seconds, samples in self._first]
        self._pace = Pace(per_sample, median(per_sample[-3:]), slow)
        return self._pace

    def may_have_tiny_maps(self) -> bool:
        """It looks only at eager workloads, since looking would make the others compile again."""
        runner, situation = self.runner, self.runner.situation
        is_eager = not (
            runner.settings.backend or any(map(is_compiled_module, runner.model.modules()))
        )
        if not (isinstance(runner, Runner) and is_eager and situation.has_conv2d):
            return True
        batch = runner.next_batch()
        # Not every batch can be cut, and then the knob is simply tried.
        with torch.no_grad(), rehearsing(runner.model), suppress(Exception):
            batch = runner.transfer(next(batches.pieces(batch, 8)))
            return meets_tiny_maps(lambda: runner.infer(batch))
        return True

    def check(self, reference: Reference, kind: Check, tolerance: float, has_metric: bool) -> str:
        on_step: OnStep = self._note_step
        if isinstance(self.runner, ScriptRunner):
            # Its own steps show a hopeless variant early, and find all its models.
            while len(self._first) < max(self._slow_calls + 2, reference.script_steps):
                self._advance()
            checked, on_step = replaying(self.runner, [], self._scratch), lambda *_: None
        else:
            checked = self.runner
        reference.restore(checked)
        if kind == "changed":
            summary = checks.check_changed(checked, reference, on_step)
        elif kind == "exact":
            summary = checks.check_exact(checked, reference, on_step)
        else:
            summary = checks.check_approximate(checked, reference, on_step, tolerance, has_metric)
        if checked is not self.runner:
            reference.restore(checked)
        self.runner.settings.read_back()  # a fall-back to eager would pass any check
        own_checks = (knob.check() for knob in self.runner.settings.knobs)
        return "; ".join(filter(None, [summary, *own_checks]))

    def warm_up(self) -> Warmed:
        devices.reset_peak_memory(self.runner.device)
        self._advance()  # a script shows its loader only now
        depth = self.runner.queue_depth()
        needed = self._slow_calls + (self._pace.slow_steps if self._pace else 0)
        for _ in range(max(depth - 1, needed - len(self._first))):
            self._advance()
        # Workers deliver in bursts, so only a whole round of them shows the loader's pace.
        last = [self._advance() for _ in range(max(1, depth))]
        seconds = sum(steps.seconds for steps in last)
        return Warmed(
            step_seconds=seconds / len(last),
            data_share=sum(steps.waited for steps in last) / seconds,
            queue_depth=depth,
            epoch_steps=self.runner.epoch_steps(),
            cycle=self.runner.cycle(),
            seconds_so_far=self.runner.setup_seconds + sum(seconds for seconds, _ in self._first),
            samples_so_far=sum(samples for _, samples in self._first),
        )

    def run_block(self, untimed: int, count: int) -> tuple[Steps, float]:
        """The timed steps; and if any step compiled, the time of the slowest, else zero."""
        before = self.runner.settings.compilations()
        settling = self.runner.advance(untimed)
        steps = self.runner.advance(count)
        compiled = self.runner.settings.compilations() != before
        return steps, max(settling.each + steps.each) if compiled else 0.0

    def inspect(self, untimed: int, count: int) -> Inspection:
        runner, phased = self.runner, None
        if not runner.timer.is_free:
            runner.advance(untimed)
            phased = runner.advance(count, phases=True)
        peak, backend = devices.peak_memory(runner.device), runner.settings.backend
        footprint = backend.footprint() if backend else None
        return Inspection(peak, runner.settings.read_back(), footprint, phased)

    def evaluate(
        self, reference: Reference, most_batches: int | None, seconds: float
    ) -> Evaluation | None:
        """The held-out metric of the weights that the workload came with."""
        if isinstance(self.runner, ScriptRunner):
            return None
        if self.runner.mode == "train":
            reference.restore(self.runner)
        fixed = any(knob.fixes_shapes for knob in self.runner.settings.knobs)
        size = self._first[-1][1] if fixed else None
        try:
            return evaluate(
                self.runner, most_batches=most_batches, seconds=seconds, piece_size=size
            )
        finally:
            devices.reset_peak_memory(self.runner.device)

    def save(self, reference: Reference, folder: Path, kind: Check) -> Artifact:
        """Write the model to `folder`, and check what the file gives when it is loaded again."""
        assert isinstance(self.runner, Runner)
        reference.restore(self.runner)
        self.runner.advance(1)  # an engine is built for the first batch that it meets
        recorded = [reference.step(index) for index in range(CHECKED_BATCHES)]
        calls = model_calls(self.runner, [step.batch for step in recorded])

        def verify(artifact: Artifact) -> None:
            predict = Predictor(artifact, folder, compiled=False)
            if reference.draws_random or kind == "changed":
                return
            for index, (call, step) in enumerate(zip(calls, recorded, strict=True)):
                with torch.no_grad():
                    outputs = list(tensors_in(snapshot(predict(*call.args, **call.kwargs))))
                expected = step.seen.outputs[: len(outputs)]
                bound = checks.exact_bound(reference, expected)
                checks.require_outputs(
                    outputs, expected, bound if kind == "exact" else LOOSE_OUTPUT_BOUND, index
                )

        return save_artifact(self.runner, calls, folder, verify)

    def landmarks(self) -> Landmarks | None:
        return landmarks_of(self.runner) if isinstance(self.runner, ScriptRunner) else None

    def _advance(self) -> Steps:
        steps = self.runner.advance(1)
        self._note_step(steps.seconds, steps.samples)
        return steps

    def _note_step(self, seconds: float, samples: int) -> None:
        index = len(self._first)
        self._first.append((seconds, samples))
        before, self._compilations = self._compilations, self.runner.settings.compilations()
        if self._pace is None or index < self._slow_calls or before != self._compilations:
            return
        usual = max([self._pace.steady_per_sample, *self._pace.first_per_sample[index : index + 1]])
        ratio = seconds / max(samples, 1) / usual
        hopeless = ratio > _HOPELESS_RATIO and seconds > _WORTH_CUTTING_SECONDS
        self._hopeless_steps = self._hopeless_steps + 1 if hopeless else 0
        if self._hopeless_steps == 2:
            raise TooSlow(f"cut short: about {ratio:.0f}× slower in its first steps")
