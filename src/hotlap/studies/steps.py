"""Running one step of a study, as the command of that name would."""

from pathlib import Path

import torch

from hotlap.api.commands import run_compare, run_profile
from hotlap.api.exporting import run_export
from hotlap.api.run import Request
from hotlap.basics import defaults
from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.report.progress import Progress
from hotlap.results.study import StudyStep
from hotlap.results.training import Plan
from hotlap.studies.keys import TARGET_KEYS, Settings
from hotlap.studies.training import train_apart
from hotlap.targets.spec import TargetSpec


def spec_of(run: str, settings: Settings) -> TargetSpec:
    options = {key: settings[key] for key in TARGET_KEYS if key in settings}
    if "input_shape" in options:
        options["input_shape"] = tuple(options["input_shape"])
    if run == "export":
        options["mode"] = "infer"
    return TargetSpec(**options)


def why_unavailable(step: StudyStep) -> str | None:
    spec = spec_of(step.run, step.settings)
    device = torch.device(spec.device) if spec.device else devices.default_device()
    return devices.why_absent(device, devices.device_counts()) or registry.why_unavailable(
        step.settings.get("set", {}), Situation.of_machine(spec.mode, device)
    )


def run_step(step: StudyStep, out: Path, weights: Path | None, say: Progress) -> None:
    """Leaves its result in `out`. `weights` are those that an earlier step trained."""
    settings: Settings = {**step.settings, "weights": str(weights)} if weights else step.settings
    get = settings.get
    request = Request(
        spec_of(step.run, settings), None, get("set"), out, get("timeout"), progress=say
    )
    plan = Plan(**{key: settings[key] for key in ("epochs", "schedule") if key in settings})
    tolerance = get("tolerance", defaults.TOLERANCE)
    if step.run == "profile":
        run_profile(request, get("steps"), get("profile"))
    elif step.run == "train":
        train_apart(request, plan, get("profile"))
    elif step.run == "export":
        run_export(request, get("formats", []), get("unfused", False), tolerance)
    else:
        run_compare(
            request,
            get("variants", []),
            get("sweep", []),
            get("pairs", defaults.PAIRS),
            get("budget", defaults.COMPARE_BUDGET),
            tolerance,
            plan if get("train") else None,
        )
