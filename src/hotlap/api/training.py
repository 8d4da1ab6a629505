"""`train`, for the command line and for Python. It runs in the caller's own process."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from hotlap.api.keeping import keeping
from hotlap.api.result import Result
from hotlap.api.run import Request, check_profiler, prepare_target
from hotlap.basics.files import expanded
from hotlap.errors import BadInput, HotlapError, flag, missing_file, unknown
from hotlap.knobs import registry
from hotlap.machine.devices import device_of
from hotlap.recipe import Recipe
from hotlap.results.training import Plan
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.targets.build import build_workload, refuse_script, with_options
from hotlap.targets.models import is_builtin
from hotlap.targets.spec import TargetSpec
from hotlap.training import state
from hotlap.training.job import TrainingJob, continued, saved_record
from hotlap.training.qat import check_qat
from hotlap.training.schedules import SCHEDULES
from hotlap.workload import Workload

# A resumed run may find its files elsewhere, or go on on another device.
_MAY_CHANGE = ("target", "data", "weights", "device")


def run_train(
    request: Request,
    changes: Mapping[str, Any],
    resume: bool | str | os.PathLike[str],
    profiler: str | None,
) -> Result | None:
    """`changes` are fields of the plan, None where not given. Only rank 0 gets a result."""
    team = Team.of_this_process()
    check_plan(continued(Plan(), changes))
    check_profiler(profiler)
    refuse_script(request.spec)
    if request.spec.is_model_file:
        raise BadInput(f"{request.spec.target} is for inference, and can't be trained")
    if request.spec.mode != "train":
        raise BadInput("train has no --mode infer")
    if request.max_memory:
        request.progress.warn("--max-memory limits workers, and train runs in this process")
    team.choose_gpu()
    with ExitStack() as stack:
        stack.enter_context(team.joined(request.timeout))
        out, checkpoint = (
            _folder_and_checkpoint(request.out, resume) if team.leads else (None, None)
        )
        if out and resume and changes.get("dry_run"):
            raise BadInput("--dry-run can't be combined with --resume")
        keeper = stack.enter_context(keeping(out, request.began, request.progress, bool(resume)))
        checkpoint = team.from_leader(checkpoint)
        spec, recipe, plan = request.spec, request.base_recipe(), Plan()
        if checkpoint:
            before = saved_record(checkpoint)
            spec, plan = _with_saved_options(spec, checkpoint["options"]), before.plan
            recipe = Recipe({**before.recipe, **recipe})
            if changes.get("qat") not in (None, plan.qat):
                raise BadInput(
                    "--qat can't change in a resumed run: give its --weights to a new one"
                )
        plan = continued(plan, changes)
        if plan.qat:
            check_qat(recipe)
        prepare_target(replace(request, spec=spec))
        request.progress("Building the workload")
        workload = (
            with_options(request.workload, spec) if request.workload else build_workload(spec)
        )
        notes = _leave_out_gpu_knobs(recipe, workload)
        folder = keeper.folder
        runner = Runner(workload, recipe, "train", folder)
        options = {k: str(v) if isinstance(v, os.PathLike) else v for k, v in asdict(spec).items()}
        built_in = bool(spec.optimizer) or workload.optimizer is None or is_builtin(spec.target)
        has_own_rate = spec.lr is not None or not built_in
        job = TrainingJob(
            runner,
            recipe,
            plan,
            spec.seed,
            team,
            folder,
            options,
            request.progress,
            keeper.keep,
            has_own_rate,
        )
        try:
            record = job.run(checkpoint, profiler, notes)
        except HotlapError as error:
            if out and (out / state.CHECKPOINT).exists():
                error.args = (f"{error}. The last good checkpoint is {out / state.CHECKPOINT}",)
            raise
        result = keeper.finish(record)
    return result if team.leads else None


def check_plan(plan: Plan) -> None:
    if plan.epochs < 1:
        raise BadInput(f"--epochs must be at least 1, not {plan.epochs}")
    if plan.schedule not in SCHEDULES:
        raise unknown("schedule", plan.schedule, SCHEDULES)
    if plan.target_accuracy is not None and not 0 < plan.target_accuracy <= 1:
        raise BadInput(f"--target-accuracy is a fraction such as 0.75, not {plan.target_accuracy}")


def _folder_and_checkpoint(
    out: str | os.PathLike[str] | None, resume: bool | str | os.PathLike[str]
) -> tuple[Path | None, dict[str, Any] | None]:
    """A run that stopped before its first checkpoint resumes from the start."""
    folder = None if out is None else expanded(out).absolute()
    if not resume:
        return folder, None
    source = folder if resume is True else expanded(resume).absolute()
    if source is None:
        raise BadInput("--resume needs the run's folder: --resume DIR")
    if resume is not True and not source.exists():
        raise missing_file("run to resume", source)
    file = source if source.is_file() else source / state.CHECKPOINT
    if folder and folder.resolve() != file.parent.resolve():
        raise BadInput("a resumed run goes on in its own folder, so leave --out out")
    return file.parent, state.read_checkpoint(file) if file.exists() else None


def _with_saved_options(spec: TargetSpec, saved: Mapping[str, Any]) -> TargetSpec:
    taken: dict[str, Any] = {}
    for option in fields(spec):
        given, before = getattr(spec, option.name), saved.get(option.name, option.default)
        if given == option.default:
            taken[option.name] = before
        elif given != before and option.name not in _MAY_CHANGE:
            was = "was not given" if before is None else f"was {before}"
            raise BadInput(
                f"{flag(option.name)} {was} in the run to resume, and can't change to {given}"
            )
    taken["weights"] = None  # the checkpoint has newer ones
    return replace(spec, **taken)


def _leave_out_gpu_knobs(recipe: Recipe, workload: Workload) -> list[str]:
    """As in plain PyTorch, a command written for a GPU still trains without one."""
    if str(recipe.get("device", device_of(workload.model))).startswith("cuda"):
        return []
    names = [knob.name for knob in registry.switched_on(recipe) if knob.is_for_cuda]
    for name in names:
        del recipe[name]
    return [f"{name} was left out: it is unavailable without a CUDA GPU." for name in names]
