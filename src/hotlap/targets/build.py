"""Building the workload that a TARGET names."""

from dataclasses import fields

import torch

from hotlap.basics.files import expanded
from hotlap.data.sources import as_batches
from hotlap.errors import BadInput, Unavailable, flag, unknown
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.targets import builtin, models
from hotlap.targets.model_files import file_workload
from hotlap.targets.optimizers import set_optimizer
from hotlap.targets.spec import TargetSpec
from hotlap.targets.user_code import user_workload
from hotlap.targets.weights import load_weights
from hotlap.workload import Workload, move_to


def check_target(spec: TargetSpec) -> None:
    """Refuse what is plainly wrong, before any process is started."""
    target = spec.target
    if spec.device:
        devices.parse_device(spec.device)
    spec.require_files()
    if models.is_builtin(target) or spec.is_model_file:
        return
    if spec.is_script:
        _check_script(spec)
    elif ":" not in target:
        raise unknown(
            "target", target, [*models.NAMES, "torchvision:NAME", "timm:NAME", "file.py:function"]
        )


def _check_script(spec: TargetSpec) -> None:
    for option in fields(spec):
        given = getattr(spec, option.name) != option.default
        if given and option.name not in ("target", "mode", "seed", "arguments"):
            raise BadInput(
                f"{flag(option.name)} doesn't apply to a script. "
                f"Its own options go after two dashes: {spec.target} -- --its-option"
            )


def refuse_script(spec: TargetSpec) -> None:
    if spec.is_script:
        raise BadInput(
            f"this needs a workload, such as {spec.target}:FUNCTION. "
            "A script works with profile, compare, tune and run"
        )


def build_workload(spec: TargetSpec) -> Workload:
    """The same workload, weights included, each time that it is called with the same spec."""
    refuse_script(spec)
    check_target(spec)
    is_builtin = models.is_builtin(spec.target)
    with seeded(spec.seed):
        if spec.is_model_file:
            workload = file_workload(spec)
        else:
            workload = builtin.builtin_workload(spec) if is_builtin else user_workload(spec)
    return with_options(workload, spec, devices.default_device() if is_builtin else None)


def with_options(
    workload: Workload, spec: TargetSpec, default_device: torch.device | None = None
) -> Workload:
    """Apply the options that suit any workload, in place."""
    if spec.weights:
        load_weights(workload.model, expanded(spec.weights))
    if spec.freeze_backbone:
        models.freeze_backbone(workload.model)
    set_optimizer(workload, spec)
    if spec.batch_size:
        try:
            workload.data = as_batches(
                workload.data, shuffle=spec.mode == "train", batch_size=spec.batch_size
            )
        except Unavailable as error:
            raise BadInput(f"--batch-size {spec.batch_size}: {error}") from None
    if device := devices.present_device(spec.device) or default_device:
        move_to(workload, device)
    return workload
