"""Building the workload that a TARGET names."""

from dataclasses import fields, replace

import torch

from hotlap.basics.files import expanded
from hotlap.data.downloads import OnProgress
from hotlap.data.recognize import GENERATED, locate
from hotlap.data.sources import as_batches
from hotlap.errors import BadInput, Unavailable, flag, unknown
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.targets import builtin, models
from hotlap.targets.hf import workload as hf
from hotlap.targets.model_files import file_workload
from hotlap.targets.optimizers import set_optimizer
from hotlap.targets.spec import TargetSpec
from hotlap.targets.user_code import user_workload
from hotlap.targets.weights import load_weights
from hotlap.workload import Workload, move_to

_FOR_SCRIPTS = ("target", "mode", "seed", "batch_dim", "no_grad_calls", "arguments")


def check_target(spec: TargetSpec) -> None:
    """Refuse what is plainly wrong, before any process is started."""
    target = spec.target
    if spec.device:
        devices.parse_device(spec.device)
    spec.require_files()
    if not spec.is_hf:
        spec.refuse(
            "max_new_tokens", reason="it is for hf:NAME. Your own code calls generate itself"
        )
    if models.is_builtin(target) or spec.is_model_file:
        return
    if spec.is_hf:
        hf.check_options(spec)
    elif spec.is_script:
        _check_script(spec)
    elif ":" not in target:
        forms = ["torchvision:NAME", "timm:NAME", "hf:NAME", "file.py:function"]
        raise unknown("target", target, [*models.NAMES, *forms])


def fetch_target(spec: TargetSpec, on_progress: OnProgress) -> None:
    """Download and unpack what the target needs, so that each worker finds it there."""
    if spec.is_hf:
        hf.fetch(spec)
    elif spec.data is not None and spec.data != GENERATED:
        locate(spec.data, on_progress)


def _check_script(spec: TargetSpec) -> None:
    for option in fields(spec):
        given = getattr(spec, option.name) != option.default
        if given and option.name not in _FOR_SCRIPTS:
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
        elif spec.is_hf:
            workload = hf.hf_workload(spec)
        else:
            workload = builtin.builtin_workload(spec) if is_builtin else user_workload(spec)
    if spec.is_hf and spec.lr is None and spec.optimizer in ("adam", "adamw"):
        spec = replace(spec, lr=hf.LEARNING_RATE)  # their own default would wreck its weights
    device = devices.default_device() if is_builtin or spec.is_hf else None
    return with_options(workload, spec, device)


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
