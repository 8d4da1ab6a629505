"""A profile's passes, inside its worker process."""

import cProfile
import math
import time
from collections import deque
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from statistics import median

import torch

from hotlap.data.sources import epoch_length, queue_depth
from hotlap.knobs import registry
from hotlap.knobs.compilation import graph_break_reasons
from hotlap.machine import devices, memory
from hotlap.machine.peaks import machine_peaks
from hotlap.profiling import counting
from hotlap.profiling.allocations import memory_profile
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.capture import capture
from hotlap.profiling.findings import Advisor
from hotlap.profiling.layer_times import LayerTimes
from hotlap.profiling.layers import call_rows, layer_rows
from hotlap.profiling.operators import operator_table
from hotlap.profiling.recorder import find_sites
from hotlap.profiling.roofline import limit_of
from hotlap.profiling.step_times import StepTimes
from hotlap.profiling.trace import write_trace
from hotlap.recipe import Value
from hotlap.results.profile import Roofline, Totals
from hotlap.results.schema import Profile
from hotlap.results.training import Ranks
from hotlap.runners.blocks import BlockPlan, Warmed
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.runners.startup import blaming_shape_option, describe
from hotlap.targets.parcel import Parcel

TRACE = "trace.json"
CPROFILE = "profile.prof"

_WARM_STEPS, _WARM_SECONDS = 8, 2.0
# The operator pass is bounded by all three, so that its trace always opens.
_CAPTURED_STEPS, _CAPTURED_SECONDS, _CAPTURED_OPERATORS = 5, 0.5, 10_000
_CPROFILE_SECONDS = 2.0
_RANKS_SECONDS = 3.0
_ENGINE_SECONDS, _ENGINE_RUNS = 1.0, 50


def run_cprofile(runner: Runner, steps: int, folder: Path) -> None:
    with cProfile.Profile() as profile:
        runner.advance(steps)
    profile.dump_stats(folder / CPROFILE)


class Profiler:
    def __init__(self, parcel: Parcel, recipe: Mapping[str, Value], scratch: Path) -> None:
        self._started = datetime.now().astimezone().isoformat(timespec="seconds")
        self._parcel, self._recipe, self._scratch = parcel, dict(recipe), scratch
        self._team = Team.of_this_process()
        self._team.choose_gpu()
        self._runner = Runner(parcel.open(), recipe, parcel.spec.mode, scratch)
        self._tree, self._times = CallTree(parcel.spec.mode), StepTimes()
        self._overheads: deque[float] = deque(maxlen=1000)
        self._files: list[str] = []

    def warm_up(self) -> None:
        runner = self._runner
        with blaming_shape_option(runner.workload):
            first = runner.advance(1)
        self._description = describe(runner, first.samples, self._parcel.spec.seed)
        devices.reset_peak_memory(runner.device)
        depth, began = queue_depth(runner.data), time.monotonic()
        fewest = max(depth, *(knob.slow_calls for knob in runner.settings.knobs), 1)
        for done in range(1, max(fewest, _WARM_STEPS) + 1):
            last = runner.advance(1)
            if done >= fewest and time.monotonic() - began > _WARM_SECONDS:
                break
        self._process_bytes = memory.peak_resident()
        runner.settings.read_back()  # fails now if the recipe fell back to eager
        # With workers, assume that the loader is what bounds the step.
        waits = 1.0 if depth else 0.0
        self._plan = BlockPlan(Warmed(last.seconds, waits, depth, epoch_length(runner.data), 0, 0))
        self._sites = find_sites(runner)
        self._layers = LayerTimes(runner, self._sites, self._tree)
        self._layers.run(1)

    def count(self) -> None:
        runner = self._runner
        batch = max(
            runner.next_batch(), runner.next_batch(), key=runner.count_samples
        )  # not a short one
        self._counts = counting.count_step(runner, self._sites, self._tree, batch)

    def capture_operators(self, folder: Path) -> None:
        by_time = _CAPTURED_SECONDS / self._plan.step_seconds
        by_size = _CAPTURED_OPERATORS / max(self._counts.whole_step[counting.CALLS], 1)
        steps = max(1 + self._has_short_batch(), int(min(_CAPTURED_STEPS, by_time, by_size)))
        captured = capture(self._runner, self._sites, self._tree, steps, self._scratch)
        self._operators = operator_table(captured)
        self._memory = memory_profile(captured, self._runner, self._process_bytes)
        write_trace(captured, folder / TRACE, self._description.job.data)
        self._files.append(TRACE)
        runs = int(min(max(_ENGINE_SECONDS / self._plan.step_seconds, 3), _ENGINE_RUNS))
        backend = self._runner.settings.backend
        self._nodes = backend.nodes(runs) if backend else []

    def run_cprofile(self, folder: Path) -> None:
        run_cprofile(self._runner, math.ceil(_CPROFILE_SECONDS / self._plan.step_seconds), folder)
        self._files.append(CPROFILE)

    def measure_machine(self) -> None:
        device = self._runner.device
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}
        precision = str(self._recipe.get("amp"))
        native = precision in devices.native_precisions(device)
        self._peaks = machine_peaks(device, half[precision] if native else torch.float32)

    def time_steps(self, most: int | None, fewest: int, seconds: float) -> int:
        """Run plain blocks and layer-timed blocks in turns. Returns the steps of each so far."""
        runner, plan, deadline = self._runner, self._plan, time.monotonic() + seconds
        while self._layers.steps < (most or math.inf):
            if self._layers.steps >= fewest and time.monotonic() > deadline:
                break
            count = plan.timed_steps()
            count = min(count, most - self._layers.steps) if most else count
            compilations = runner.settings.compilations()
            runner.advance(plan.untimed_steps())
            # Neither kind of block always comes first, after the pause for bookkeeping.
            layers_first = len(self._overheads) % 2
            layered = self._layers.run(count) if layers_first else None
            plain = runner.advance(count)
            layered = layered or self._layers.run(count)
            phased = None if plain.phases else runner.advance(count, phases=True)
            if runner.settings.compilations() != compilations:
                continue
            self._layers.keep()
            self._times.add(plain)
            if phased:
                self._times.add_phases(phased)
            plan.learn(plain)
            ratio = (layered.seconds / layered.samples) / (plain.seconds / plain.samples)
            self._overheads.append(ratio - 1)
        return self._layers.steps

    def time_with_ranks(self, timeout: float | None) -> Ranks:
        """Data-parallel steps. The leader has timed its own steps by now, as one process alone."""
        runner, team = self._runner, self._team
        with team.joined(timeout):
            alone = self._times.step() if team.leads else None
            team.average_gradients(runner)
            last = runner.advance(3 + queue_depth(runner.data)).each[-1]
            count = team.from_leader(min(max(math.ceil(_RANKS_SECONDS / last), 5), 200))
            times = StepTimes([runner.advance(count, phases=True)])
            phases, speed = times.phases(), alone.samples / alone.seconds if alone else 0.0
            assert phases
            return team.summarize(phases, times.waiting(), times.step().samples, speed)

    def result(self, target: str) -> Profile:
        counts, step, phases = self._counts, self._times.step(), self._times.phases()
        assert phases
        layers = layer_rows(self._sites, self._tree, self._layers, counts, self._peaks)
        in_layers = phases.forward + phases.backward
        flops, moved, calls = counts.whole_step[[counting.FLOPS, counting.MOVED, counting.CALLS]]
        profile = Profile(
            started=self._started,
            environment=self._description.environment,
            job=self._description.job,
            notes=self._notes(),
            recipe=self._recipe,
            effects=self._runner.settings.read_back(),
            step=step,
            overhead=median(self._overheads),
            phases=phases,
            totals=Totals(
                parameters=self._description.job.parameters,
                forward_flops=int(counts.by_slot[0::2, counting.FLOPS].sum()),
                backward_flops=int(counts.by_slot[1::2, counting.FLOPS].sum()),
                peak_bytes=self._memory.peak,
                saved_bytes=int(counts.by_slot[0::2, counting.SAVED].sum()),
                unattributed_seconds=float(
                    step.seconds - (phases.total - in_layers) - self._layers.means().sum()
                ),
            ),
            layers=layers,
            calls=call_rows(self._tree, self._layers),
            operators=self._operators,
            without_formula=counts.without_formula,
            memory=self._memory,
            roofline=Roofline(
                peaks=self._peaks, step=limit_of(step.seconds, flops, moved, calls, self._peaks)
            ),
            timings=self._times.recent_blocks(),
            files=self._files,
            nodes=self._nodes,
        )
        slots = counts.by_slot[:, counting.SUBNORMAL].nonzero()[0]
        subnormal = [self._tree.calls[slot // 2].path for slot in slots]
        situation = registry.under(self._recipe, self._description.situation)
        profile.findings = Advisor(target, situation, graph_break_reasons(), subnormal).of_profile(
            profile
        )
        return profile

    def _has_short_batch(self) -> bool:
        """Whether the few captured steps may well include an epoch's last batch."""
        return 1 < (epoch_length(self._runner.data) or math.inf) < 20

    def _notes(self) -> list[str]:
        notes = (
            [] if self._counts.has_saved else ["Saved bytes can't be measured under torch.func."]
        )
        if self._sites[0].block and not self._runner.situation.is_onnx_file:
            notes.append(
                f"Under {self._sites[0].block} the model is one block, with the FLOPs of its eager "
                "form. Profile it eager to see its layers."
            )
        if any(knob.is_foreign for knob in self._runner.settings.knobs):
            notes.append("The engine's own memory shows only in the figure for the whole process.")
        return notes
