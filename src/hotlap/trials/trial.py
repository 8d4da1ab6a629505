"""One variant, inside its worker process."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from hotlap.errors import HotlapError
from hotlap.generation.facts import Generating, noting
from hotlap.knobs.recording import OperatorTimes
from hotlap.machine import devices, memory
from hotlap.machine.chores import timing_chores
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.counting import count_step
from hotlap.profiling.generation_times import may_hide_a_loop, survey
from hotlap.profiling.sites import find_sites
from hotlap.recipe import Value
from hotlap.results.models import Footprint
from hotlap.results.schema import ChangedText
from hotlap.runners.blocks import Warmed
from hotlap.runners.epoch_blocks import EpochBlocks
from hotlap.runners.runner import Runner
from hotlap.runners.startup import Description, blaming_shape_option, describe
from hotlap.runners.stepper import Steps
from hotlap.scripts.length import planned_steps
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.scripts.starting import start_runner
from hotlap.scripts.validation_time import Validation, time_validation
from hotlap.targets.packing import PackedJob
from hotlap.trials.draws import draw_in_logical_order
from hotlap.trials.import_time import exit_seconds, import_seconds

_FEWEST_WARM_STEPS, _BASELINE_WARM_STEPS = 3, 12
_HOPELESS_RATIO = 8
_WORTH_CUTTING_SECONDS = 0.25


class TooSlow(HotlapError):
    """So much slower than the baseline that timing it properly would waste the run."""


@dataclass(frozen=True)
class Pace:
    """How the baseline's first steps went."""

    first_per_sample: list[float]
    steady_per_sample: float
    slow_steps: int
    # The shares of those steps that went on gc.collect and the like.
    chores: dict[str, float]


class Inspection(NamedTuple):
    peak_bytes: int
    effects: dict[str, str]
    footprint: Footprint | None
    # Where the timed blocks don't have the phases.
    phase_block: Steps | None


class Trial:
    def __init__(
        self,
        packed: PackedJob,
        recipe: Mapping[str, Value],
        scratch: Path,
        pace: Pace | None,
        matching_draws: bool,
        confines: bool,
    ) -> None:
        if matching_draws:
            draw_in_logical_order()
            if memory.has_glibc():  # nothing here is timed, and page faults can be a third of it
                memory.keep_freed_memory()
        python, began = import_seconds() + exit_seconds(), time.perf_counter()
        self.runner = start_runner(packed, recipe, scratch, matching_draws, confines)
        self._setup_seconds = python + time.perf_counter() - began - self.runner.setup_seconds
        self.seed, self.scratch, self._pace = packed.spec.seed, scratch, pace
        self.first_steps: list[tuple[float, int]] = []
        self.slow_calls = max((knob.slow_calls for knob in self.runner.settings.knobs), default=1)
        self._compilations = self._hopeless_steps = 0
        # The last step of the job's own, unless a check has run since.
        self.latest: Steps | None = None
        self.generates = False
        self.changed_texts: list[ChangedText] = []
        self._blocks = EpochBlocks(self.runner)

    def describe(self) -> Description:
        """It takes the first step."""
        decodings: list[Generating] = []
        with blaming_shape_option(self.runner.origin):
            with noting(decodings):
                if may_hide_a_loop(self.runner):
                    survey(self.runner, find_sites(self.runner), self.advance)
                else:
                    self.advance()
            samples = self.first_steps[-1][1]
            self.generates = bool(decodings) and self.runner.mode == "infer"
            return describe(self.runner, samples, self.seed, decodings)

    def find_pace(self, most_seconds: float) -> Pace:
        """Run the baseline well past any slow first calls, to learn how many there are."""
        began = time.perf_counter()
        with timing_chores() as chores:
            while len(self.first_steps) < _FEWEST_WARM_STEPS or (
                len(self.first_steps) < _BASELINE_WARM_STEPS
                and sum(seconds for seconds, _ in self.first_steps) < most_seconds
            ):
                self.advance()
        shares = {name: each / (time.perf_counter() - began) for name, each in chores.items()}
        times = [seconds for seconds, _ in self.first_steps]
        slow = next((i for i, seconds in enumerate(times) if seconds < 2 * median(times[-3:])), 0)
        per_sample = [seconds / max(samples, 1) for seconds, samples in self.first_steps]
        self._pace = Pace(per_sample, median(per_sample[-3:]), slow, shares)
        return self._pace

    def time_operators(self) -> OperatorTimes:
        runner = self.runner
        runner.make_room(1 + runner.counted_steps())
        runner.ready_to_count()
        return count_step(runner, find_sites(runner), CallTree(runner.mode)).operators

    def job_steps(self) -> int | None:
        runner = self.runner
        if not isinstance(runner, ScriptRunner):
            return None
        frame, is_over_tokens = runner._loop.gr_frame, runner.finder.loops.is_inside_loop
        return runner.length or planned_steps(frame, runner.epoch_steps(), is_over_tokens)

    def epoch_steps(self) -> int | None:
        return self.runner.epoch_steps()

    def time_validation(self, epochs: int) -> Validation | None:
        return (
            time_validation(self.runner, epochs) if isinstance(self.runner, ScriptRunner) else None
        )

    def has_held_out_data(self) -> bool:
        if self.generates:  # its texts are judged instead
            return False
        if isinstance(self.runner, Runner):
            return self.runner.workload.val_data is not None
        return self.runner.mode == "infer"

    def warm_up(self) -> Warmed:
        devices.reset_peak_memory(self.runner.device)
        if not (has_stepped := self.latest is not None):
            self.advance()  # a script shows its loader only now
        depth = self.runner.queue_depth()
        needed = self.slow_calls + (self._pace.slow_steps if self._pace else 0)
        for _ in range(max(depth - 1, needed - len(self.first_steps))):
            self.advance()
        # Workers deliver in bursts, so only a whole round of them shows the loader's pace.
        last = [self.advance() for _ in range(depth)]
        if not last:
            is_steady = len(self.first_steps) > needed and has_stepped
            last = [self.latest if self.latest and is_steady else self.advance()]
        seconds = sum(steps.seconds for steps in last)
        return Warmed(
            step_seconds=seconds / len(last),
            data_share=sum(steps.waited for steps in last) / seconds,
            queue_depth=depth,
            epoch_steps=self.runner.epoch_steps(),
            cycle=self.runner.cycle(),
            setup_seconds=self._setup_seconds,
            seconds_so_far=self.runner.setup_seconds
            + sum(seconds for seconds, _ in self.first_steps),
            samples_so_far=sum(samples for _, samples in self.first_steps),
        )

    def run_block(self, untimed: int, count: int, epochs: float) -> tuple[Steps, float]:
        """The timed steps; and if any step compiled, the time of the slowest, else zero."""
        before = self.runner.settings.compilations()
        usual = self._pace.steady_per_sample if self._pace else 0.0
        settling, steps = self._blocks.block(untimed, count, epochs, usual)
        compiled = self.runner.settings.compilations() != before
        return steps, max(settling.each + steps.each) if compiled else 0.0

    def last_step(self) -> Steps:
        return self.latest or self.advance()

    def inspect(self, untimed: int, count: int) -> Inspection:
        runner, phased = self.runner, None
        if not runner.timer.is_free:
            runner.advance(untimed)
            phased = runner.advance(count, phases=True)
        peak, backend = devices.peak_memory(runner.device), runner.settings.backend
        footprint = backend.footprint() if backend else None
        return Inspection(peak, runner.settings.read_back(), footprint, phased)

    def advance(self) -> Steps:
        steps = self.latest = self.runner.advance(1)
        self.note_step(steps.seconds, steps.samples)
        return steps

    def note_step(self, seconds: float, samples: int) -> None:
        index = len(self.first_steps)
        self.first_steps.append((seconds, samples))
        before, self._compilations = self._compilations, self.runner.settings.compilations()
        if self._pace is None or index < self.slow_calls or before != self._compilations:
            return
        usual = max([self._pace.steady_per_sample, *self._pace.first_per_sample[index : index + 1]])
        ratio = seconds / max(samples, 1) / usual
        hopeless = ratio > _HOPELESS_RATIO and seconds > _WORTH_CUTTING_SECONDS
        self._hopeless_steps = self._hopeless_steps + 1 if hopeless else 0
        if self._hopeless_steps == 2:
            raise TooSlow(f"cut short: about {ratio:.0f}× slower in its first steps")
