"""A profile's passes, inside its worker process."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch

from hotlap.basics import size_limits
from hotlap.generation.batching import Sample, measure_batching
from hotlap.generation.facts import Generating, noting
from hotlap.knobs.execution.compilation import graph_break_reasons
from hotlap.knobs.recording import Recording
from hotlap.machine import devices, memory
from hotlap.machine.chores import timing_chores
from hotlap.machine.peaks import machine_peaks
from hotlap.profiling import counting, notes
from hotlap.profiling.allocations import memory_profile
from hotlap.profiling.batching import time_batching
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.capture import MARGINS, Capture, capture
from hotlap.profiling.findings import Advisor
from hotlap.profiling.generation_times import GenerationTimes, may_hide_a_loop, survey
from hotlap.profiling.layer_times import LayerTimes
from hotlap.profiling.layers import call_rows, layer_rows
from hotlap.profiling.operators import operator_table
from hotlap.profiling.python_calls import CPROFILE, run_cprofile
from hotlap.profiling.rank_times import time_with_ranks
from hotlap.profiling.script_lines import sample_lines, with_own_loading
from hotlap.profiling.sites import find_sites, follow_model
from hotlap.profiling.step_times import StepTimes
from hotlap.profiling.totals import step_roofline, step_totals
from hotlap.profiling.trace import TRACE, write_trace
from hotlap.recipe import Value
from hotlap.results.profile import Batching, ScriptLine
from hotlap.results.schema import Profile, timestamp
from hotlap.results.training import Ranks
from hotlap.runners.blocks import BlockPlan, Warmed
from hotlap.runners.ranks import Team
from hotlap.runners.startup import blaming_shape_option, describe
from hotlap.runners.stepper import OutOfSteps, Stepper
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.scripts.starting import start_runner
from hotlap.targets.packing import PackedJob

_WARM_STEPS, _WARM_SECONDS = 8, 2.0
# The operator pass is bounded by all three, so that its trace always opens.
_CAPTURED_STEPS, _CAPTURED_SECONDS, _CAPTURED_OPERATORS = 5, 0.5, 10_000
_SETTLING_SECONDS = 5.0
_FEWEST_GENERATIONS = 2
_CPROFILE_SECONDS = 2.0
_LINES_SECONDS, _LINES_STEPS = 1.0, 200
_ENGINE_SECONDS, _ENGINE_RUNS = 1.0, 50

T = TypeVar("T")


def start_profiler(packed: PackedJob, recipe: Mapping[str, Value], scratch: Path) -> "Profiler":
    return Profiler(start_runner(packed, recipe, scratch), recipe, packed.spec.seed, scratch)


class Profiler:
    def __init__(
        self, runner: Stepper, recipe: Mapping[str, Value], seed: int, scratch: Path
    ) -> None:
        self._started = timestamp()
        self._runner, self._recipe, self._seed, self._scratch = runner, dict(recipe), seed, scratch
        self._team = Team.of_this_process()
        self._tree, self._times = CallTree(runner.mode), StepTimes()
        self._overheads: deque[float] = deque(maxlen=1000)
        self._files: list[str] = []
        self._lines: list[ScriptLine] = []
        self._chores: dict[str, float] = {}
        self._generations: GenerationTimes | None = None
        self._sample: Sample | None = None
        self._batching: Batching | None = None
        self._batched_call: tuple[int, float] | None = None
        # Of a generation: the rounds in all the plain steps, and in all those with timed layers.
        self._plain_rounds = self._layered_rounds = 0.0

    @property
    def timed_steps(self) -> int:
        return self._times.count

    def warm_up(self, most_steps: int = _WARM_STEPS) -> None:
        runner = self._runner
        decodings: list[Generating] = []
        with blaming_shape_option(runner.origin), noting(decodings):
            first = runner.advance(1)  # only then is a script's model known
        size_limits.MODULES.listed(runner.model.modules())
        devices.reset_peak_memory(runner.device)
        depth, began = runner.queue_depth(), time.monotonic()
        fewest = max(depth, *(knob.slow_calls for knob in runner.settings.knobs), 1)
        for done in range(1, max(fewest, most_steps) + 1):
            last = runner.advance(1)
            if done >= fewest and time.monotonic() - began > _WARM_SECONDS:
                break
        while not runner.is_settled() and time.monotonic() - began < _SETTLING_SECONDS:
            runner.advance(1)
        self._sites, self._warm = find_sites(runner), last
        if runner.generates or may_hide_a_loop(runner):
            self._survey()
        self._description = describe(runner, first.samples, self._seed, decodings)
        self._process_bytes = memory.peak_resident()
        runner.settings.read_back()  # fails now if the recipe fell back to eager
        # With workers, assume that the loader is what bounds the step.
        waits, epoch = 1.0 if depth else 0.0, runner.epoch_steps()
        self._plan = BlockPlan(Warmed(last.seconds, waits, depth, epoch, 0, 0, runner.cycle()))
        self._layers = LayerTimes(runner, self._sites, self._tree)
        if not runner.generates:  # whose first calls warm the recorder up for the rest
            self._unbroken(1, self._layers.run)

    def _survey(self) -> None:
        runner, sites = self._runner, self._sites
        log = self._unbroken(1, lambda _: survey(runner, sites, partial(runner.advance, 1)))
        if runner.generates:
            self._generations, self._sample = GenerationTimes(runner, sites, log), log.sample
            self._tree.early_calls = self._generations.early_calls()

    def try_batching(self) -> None:
        """Of `generate`. Under a recipe, another batch size might compile or convert it again."""
        if self._sample and not self._recipe:
            self._batching = measure_batching(
                self._sample, int(self._warm.rounds), self._warm.seconds
            )
        self._sample = None  # it holds the model, which a script makes anew when run again

    def count(self) -> None:
        runner = self._runner
        runner.ready_to_count()
        self._counts = self._unbroken(
            runner.counted_steps(), lambda _: counting.count_step(runner, self._sites, self._tree)
        )
        is_single = runner.mode == "infer" and self._description.job.batch_size == 1
        if is_single and not (self._recipe or self._generations):
            self._batched_call = self._unbroken(1, lambda _: time_batching(runner))

    def capture_operators(self, folder: Path) -> None:
        runner = self._runner
        by_time = _CAPTURED_SECONDS / self._plan.step_seconds
        by_size = _CAPTURED_OPERATORS / max(self._counts.whole_step[counting.CALLS], 1)
        most = min(_CAPTURED_STEPS, by_time, by_size, runner.longest_block())

        def capturing(margin: float, steps: int) -> Capture:
            return capture(runner, self._sites, self._tree, steps - 1, self._scratch, margin=margin)

        count = 1 if runner.generates else 1 + max(1 + self._has_short_batch(), int(most))
        for margin in MARGINS:
            captured = self._unbroken(count, partial(capturing, margin))
            if not captured.has_lost_kernels():
                break
        self._operators = operator_table(captured)
        self._memory = memory_profile(captured, runner, self._process_bytes)
        is_whole = write_trace(captured, folder / TRACE, self._description.job.data)
        self._files.append(TRACE)
        on_gpu = runner.device.type == "cuda"
        self._capture_notes = list(notes.of_capture(captured, self._operators, is_whole, on_gpu))
        runs = int(min(max(_ENGINE_SECONDS / self._plan.step_seconds, 3), _ENGINE_RUNS))
        backend = runner.settings.backend
        self._nodes = backend.nodes(runs) if backend else []

    def run_cprofile(self, folder: Path) -> None:
        steps = math.ceil(_CPROFILE_SECONDS / self._plan.step_seconds)
        self._unbroken(steps, lambda count: run_cprofile(self._runner, count, folder))
        self._files.append(CPROFILE)

    def time_lines(self) -> None:
        """Of a script. A workload has no lines of its own outside its step."""
        if not isinstance(runner := self._runner, ScriptRunner):
            return

        def sampled(count: int) -> None:
            with timing_chores() as chores:
                steps, self._lines = sample_lines(runner, count)
            seconds = steps.seconds + steps.validation_seconds
            self._chores = {name: each / seconds for name, each in chores.items()}

        count = min(
            max(_LINES_SECONDS / self._plan.step_seconds, 2 - runner.generates), _LINES_STEPS
        )
        if self._team.size == 1:  # ranks can't run a script again, so they have no steps to spare
            self._unbroken(int(count), sampled)

    def measure_machine(self) -> None:
        device = self._runner.device
        precision = str(self._recipe.get("amp"))
        native = precision in devices.native_precisions(device)
        dtype = devices.HALF_DTYPES[precision] if native else torch.float32
        self._peaks = machine_peaks(device, dtype)

    def time_steps(self, most: int | None, fewest: int, seconds: float) -> int:
        """Run plain blocks and layer-timed blocks in turns. Returns the steps of each so far."""
        runner, plan, deadline = self._runner, self._plan, time.monotonic() + seconds
        generations = self._generations
        fewest = min(fewest, _FEWEST_GENERATIONS) if generations and not most else fewest
        while self._layers.steps < (limit := most or runner.length or math.inf):
            if self._layers.steps >= fewest and time.monotonic() > deadline:
                break
            count = int(min(plan.timed_steps(), limit - self._layers.steps, runner.longest_block()))
            compilations = runner.settings.compilations()
            runner.advance(int(min(plan.untimed_steps(), runner.longest_block() - 1)))
            # Neither kind of block always comes first, after the pause for bookkeeping.
            layers_first = len(self._overheads) % 2
            layered = self._unbroken(count, self._layers.run) if layers_first else None
            plain = self._unbroken(count, generations.run) if generations else runner.advance(count)
            layered = layered or self._unbroken(count, self._layers.run)
            phased = None if plain.phases else runner.advance(count, phases=True)
            if min(len(layered.each), len(plain.each)) < count or (
                not most and count > (runner.length or count)
            ):
                continue  # a script turned out to be shorter than the block
            if runner.settings.compilations() != compilations:
                continue
            self._layers.keep()
            self._times.add(plain)
            if phased:
                self._times.add_phases(phased)
            plan.learn(plain)
            if generations:
                generations.keep(plain)
                self._plain_rounds += plain.rounds
                self._layered_rounds += layered.rounds
            slow, usual = (
                each.seconds / (each.rounds or each.samples) for each in (layered, plain)
            )
            self._overheads.append(slow / usual - 1)
        return self._layers.steps

    def time_with_ranks(self, timeout: float | None) -> Ranks:
        return time_with_ranks(self._runner, self._team, self._times, timeout)

    def _unbroken(self, count: int, run: Callable[[int], T]) -> T:
        """Run a pass over at most `count` steps, and again if a script ends in the middle of it."""
        runner = self._runner
        while True:
            room, known_length = runner.make_room(count), runner.length
            follow_model(self._sites, runner.model)
            try:
                with runner.unbroken():
                    return run(room)
            except OutOfSteps:
                if not runner.length or runner.length == known_length:  # nothing was learned
                    raise

    def result(self, target: str) -> Profile:
        counts, step, timed = self._counts, self._times.step(), self._times.phases()
        assert timed
        phases = with_own_loading(timed, self._lines)
        times, generation = self._layers, None
        if self._generations:
            generation = self._generations.result(counts.call_bytes, self._peaks)
            generation.batching = self._batching
            times = times.stretched(self._to_plain_length(self._layered_rounds / times.steps))
            counts = counts.stretched(self._tree.stretch(self._to_plain_length(counts.rounds)))
        layers = layer_rows(self._sites, self._tree, times, counts, self._peaks)
        job = self._description.job
        profile = Profile(
            started=self._started,
            environment=self._description.environment,
            job=job,
            notes=self._notes(),
            recipe=self._recipe,
            effects=self._runner.settings.read_back(),
            step=step,
            overhead=median(self._overheads),
            phases=phases,
            totals=step_totals(step, phases, times, counts, job.parameters, self._memory.peak),
            layers=layers,
            calls=call_rows(self._tree, times),
            operators=self._operators,
            without_formula=counts.without_formula,
            memory=self._memory,
            roofline=step_roofline(step, phases, times, counts, self._peaks),
            timings=self._times.recent_blocks(),
            files=self._files,
            nodes=self._nodes,
            validation_seconds=self._times.validation_seconds / step.count,
            lines=self._lines,
            generation=generation,
        )
        slots = counts.by_slot[:, counting.SUBNORMAL].nonzero()[0]
        subnormal = [self._tree.calls[slot // 2].path for slot in slots]
        # The knobs reach only a DataLoader's time.
        recording = Recording(step, timed, counts.operators, self._chores, self._batched_call)
        situation = replace(self._description.situation, recording=recording)
        advisor = Advisor(target, self._recipe, situation, graph_break_reasons(), subnormal)
        profile.findings = advisor.of_profile(profile)
        return profile

    def _to_plain_length(self, rounds: float) -> float:
        """Each pass meets other prompts, whose texts may be longer or shorter."""
        plain = self._plain_rounds / self._times.count
        return (plain - 1) / (rounds - 1) if min(plain, rounds) > 1 else 1.0

    def _has_short_batch(self) -> bool:
        """Whether the few captured steps may well include an epoch's last batch."""
        return 1 < (self._runner.epoch_steps() or math.inf) < 20

    def _notes(self) -> list[str]:
        runner, is_onnx_file = self._runner, self._description.situation.is_onnx_file
        return [
            *(
                []
                if self._counts.has_saved
                else ["Saved bytes can't be measured under torch.func."]
            ),
            *notes.of_script(runner),
            *self._capture_notes,
            *notes.of_recipe(runner, self._recipe, self._sites, is_onnx_file),
        ]
