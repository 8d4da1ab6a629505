"""The measuring commands, as both the command line and the Python functions call them."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from hotlap.api.result import Result
from hotlap.api.run import Request, Run, check_profiler, check_tolerance, prepare_target, running
from hotlap.api.training import check_plan
from hotlap.basics import size_limits
from hotlap.errors import BadInput, HotlapError
from hotlap.knobs import registry
from hotlap.processes.hangs import FIRST_CALL_SECONDS, patience
from hotlap.processes.workers import OutOfTime
from hotlap.profiling.findings import Advisor
from hotlap.profiling.profiler import Profiler, start_profiler
from hotlap.recipe import Recipe, RecipeLike, knob_names, parse_sweep
from hotlap.results.schema import Comparison, Gate, Tuning
from hotlap.results.training import Plan
from hotlap.runners.ranks import Team
from hotlap.search.candidates import Limits
from hotlap.search.tune import tune
from hotlap.targets.build import refuse_script
from hotlap.trials.bench import ProcessBench
from hotlap.trials.compare import compare
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.session import Session, opening_fields

# A profile times for this long, or saves this often on its way to a given number of steps.
TIMING_SECONDS = 6.0
FEWEST_STEPS = 5
_SEEMS_HUNG_SECONDS = 3.0


def run_profile(request: Request, steps: int | None, profiler: str | None) -> Result | None:
    """Under torchrun, only rank 0 gets a result."""
    recipe, say = request.base_recipe(), request.progress
    _check_steps(steps)
    size_limits.STEPS.check(steps or 0)
    if request.workload:  # the worker would refuse it too, but only after a slow copy
        size_limits.MODULES.listed(request.workload.model.modules())
    check_profiler(profiler)
    team = Team.of_this_process()
    if team.size > 1 and request.spec.mode != "train":
        raise BadInput("several ranks can only profile training")
    with running(request) as run:
        say("Starting and warming up")
        # Ranks wait for each other, within a limit of their own.
        limit = request.timeout or (FIRST_CALL_SECONDS if team.size == 1 else math.inf)
        began = time.monotonic()
        worker = run.workers.start(limit, start_profiler, run.packed, recipe, run.workers.scratch)
        if not team.leads:
            worker.call(limit, Profiler.time_with_ranks, request.timeout)
            return None
        worker.call(limit, Profiler.warm_up)
        worker.call(limit, Profiler.try_batching)
        if team.size == 1:  # no pass takes much longer than warming up did
            expected = time.monotonic() - began + TIMING_SECONDS
            limit = request.timeout or patience(expected, request.spec.is_script)
        say("Counting FLOPs and bytes")
        worker.call(limit, Profiler.count)
        say("Capturing operators and memory")
        worker.call(limit, Profiler.capture_operators, run.staging)
        if profiler == "cprofile":
            say("Running cProfile")
            worker.call(limit, Profiler.run_cprofile, run.staging)
        worker.call(limit, Profiler.time_lines)
        say("Measuring this machine's limits")
        worker.call(limit, Profiler.measure_machine)
        say("Timing phases and layers")
        fewest = min(steps or FEWEST_STEPS, FEWEST_STEPS)
        while True:
            done = worker.call(limit, Profiler.time_steps, steps, fewest, TIMING_SECONDS)
            record = worker.call(limit, Profiler.result, request.as_typed())
            if done >= (steps or done):
                break
            run.keep(record)
            say.bar("Timing phases and layers", done, steps)
        if team.size > 1:
            say(f"Timing {team.size} ranks together")
            record.ranks = worker.call(limit, Profiler.time_with_ranks, request.timeout)
            alone = "" if request.spec.is_script else ", running alone"
            record.notes.append(f"All but the table of ranks is of rank 0{alone}.")
        return run.finish(record)


def run_compare(
    request: Request,
    variants: Sequence[RecipeLike],
    sweeps: Sequence[str],
    pairs: int,
    budget: float,
    tolerance: float,
    plan: Plan | None,
    against: Request | None = None,
    fail_above: float | None = None,
) -> Result:
    base = request.base_recipe()
    variants, parsed = size_limits.VARIANTS.listed(variants), list(map(parse_sweep, sweeps))
    size_limits.VARIANTS.listed(itertools.chain(variants, *parsed))
    recipes = [registry.resolve(variant) for variant in variants]
    swept = [[registry.resolve(each) for each in sweep] for sweep in parsed]
    everything = [*recipes, *(each for sweep in swept for each in sweep)]
    if plan:
        check_plan(plan)
        refuse_script(request.spec)
        if against:
            raise BadInput("--against compares speed, so it can't go with --epochs")
        if any(map(registry.model_changes, everything)):  # which times their inference too
            request = replace(request, spec=replace(request.spec, mode="train"))
        if request.spec.mode != "train":
            raise BadInput("--epochs trains each variant, so it can't go with --mode infer")
    if against:
        prepare_target(against)
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise BadInput(f"--fail-above is a slowdown such as 5%, not {fail_above}")
    if not everything and not against:
        raise BadInput(
            "give at least one variant, such as channels_last=on, a --sweep, or --against"
        )
    if pairs < 1:
        raise BadInput(f"--pairs must be at least 1, not {pairs}")
    size_limits.PAIRS.check(pairs)
    _check_settings(budget, tolerance)
    approximate = any(
        "approximate" in registry.risks({**base, **each}, base, request.spec.mode)
        for each in everything
    )
    with running(request) as run:
        other = None
        if against:
            against.spec = replace(against.spec, mode=request.spec.mode)
            other = run.packed_job_of(against, finding_mode=False)
        bench = _begin(run, request, base, tolerance, approximate, max(budget, 60) / 2)
        record = Comparison(**opening_fields(bench), against=other.spec.target if other else None)
        record.gate = None if fail_above is None else Gate(fail_above=fail_above)
        session = Session(bench, record, request.began, request.progress, run.keep)
        session.save()
        compare(session, recipes, swept, pairs, budget, plan, other)
        return run.finish(record)


def run_tune(
    request: Request,
    budget: float,
    tolerance: float,
    exact: bool,
    skip: Iterable[str],
    allow: Iterable[str],
    steps: int | None = None,
) -> Result:
    base = request.base_recipe()
    limits = Limits(_knob_names(skip), _knob_names(allow), exact)
    _check_settings(budget, tolerance)
    _check_steps(steps)
    approximate = not exact and any(
        knob.risk(value, request.spec.mode) == "approximate"
        for knob in registry.all_knobs().values()
        if knob.name not in (*limits.skip, "device")
        for value in knob.choices
    )
    with ExitStack() as stack:
        try:
            run = stack.enter_context(running(request, budget))
            bench = _begin(run, request, base, tolerance, approximate, budget / 8, budget)
        except OutOfTime as late:
            raise HotlapError(_why_unmeasured(budget, late)) from None
        findings = Advisor(request.as_typed(), base, bench.description.situation).of_recording()
        record = Tuning(**opening_fields(bench), budget_seconds=budget, findings=findings)
        record.job_steps = steps or bench.job_steps
        say = request.progress
        session = Session(bench, record, request.began, say, run.keep, announce=say.line)
        session.save()
        tune(session, limits, run.staging)
        return run.finish(record)


def _why_unmeasured(budget: float, late: OutOfTime) -> str:
    start = f"the budget of {budget:g} s ran out before the baseline was measured"
    place = f"\n\n{late.frames}" if late.frames else ""
    if late.still_seconds >= _SEEMS_HUNG_SECONDS:
        return f"{start}. It seems hung: it did nothing for {late.still_seconds:.0f} s{place}"
    if place:
        return f"{start}. It was at the line below. Unless it hangs there, raise --budget{place}"
    return f"{start}: give tune a larger --budget"


def _begin(
    run: Run,
    request: Request,
    base: Recipe,
    tolerance: float,
    approximate: bool,
    scoring: float,
    budget: float | None = None,
) -> ProcessBench:
    baseline = Entry("baseline", dict(base))
    bench = ProcessBench(
        run.workers, run.packed, baseline, tolerance, request.timeout, request.progress
    )
    try:
        bench.begin(approximate, scoring, budget)
    except Stopped as stop:
        raise HotlapError(f"the baseline can't run: {stop.reason}") from None
    return bench


def _check_steps(steps: int | None) -> None:
    if steps is not None and steps < 1:
        raise BadInput(f"--steps must be at least 1, not {steps}")


def _check_settings(budget: float, tolerance: float) -> None:
    if Team.of_this_process().size > 1:
        raise BadInput("only train and profile run under torchrun")
    if not 0 < budget < math.inf:
        raise BadInput(f"--budget must be a number of seconds above zero, not {budget}")
    check_tolerance(tolerance)


def _knob_names(names: Iterable[str]) -> list[str]:
    return [registry.find_knob(name).name for name in knob_names(names)]
