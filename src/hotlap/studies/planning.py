"""From a study file and the options to the steps as they will run on this machine."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from hotlap.basics import size_limits
from hotlap.basics.files import expanded
from hotlap.data.recognize import GENERATED, locate
from hotlap.errors import BadInput
from hotlap.machine import devices
from hotlap.machine.environment import describe_environment
from hotlap.recipe import parse_sweep
from hotlap.report.progress import Progress
from hotlap.results.schema import timestamp
from hotlap.results.study import Study, StudyStep
from hotlap.studies import supplies
from hotlap.studies.keys import KEYS_OF_RUN, Settings, data_set_name
from hotlap.studies.reading import Layers, StepEntry, StudyFile, located, slug
from hotlap.studies.steps import spec_of
from hotlap.targets.build import check_target

# Where quick sizes change one of these, the model is not trained as the study intends.
_TRAINING_SIZES = ("epochs", "subset", "image_size")


@dataclass(frozen=True)
class Options:
    """`data`, `weights` and `device` replace those at the top of the file, not a step's own."""

    full: bool = False
    data: str | None = None
    weights: str | None = None
    device: str | None = None


def plan_study(file: StudyFile, options: Options, say: Progress) -> Study:
    """Raises BadInput for any mistake that can be seen without running a step."""
    on_cpu = "cpu" if file.layers.always.get("device") == "cpu" else None
    device = devices.present_device(options.device or on_cpu) or devices.default_device()
    given, lacks, quick = _given(options), _lacks(device), False
    steps: dict[str, StudyStep] = {}
    for entry in file.steps:
        full = _settings(file.layers, given, entry, lacks)
        settings = _settings(
            file.layers, given, entry, lacks if options.full else {*lacks, "quick"}
        )
        with located(file.path), located(f"step {entry.name!r}"):
            _check(entry.run, settings)
        trains = entry.run == "train" or settings.get("train", False)
        cut = trains and any(settings.get(key) != full.get(key) for key in _TRAINING_SIZES)
        source = steps.get(settings.get("weights_from", ""))
        quick |= settings != full
        steps[entry.name] = StudyStep(
            name=entry.name,
            about=entry.about,
            run=entry.run,
            folder=f"steps/{slug(entry.name)}",
            settings=settings | _checksums(settings),
            too_short_to_rank=cut or bool(source and source.too_short_to_rank),
        )
    if given.get("data", GENERATED) != GENERATED:
        locate(given["data"], say.bar)
    everything = [step.settings for step in steps.values()]
    with located(file.path):
        notes = supplies.settle_data(everything) + supplies.settle_pretrained(everything, say)
    return Study(
        started=timestamp(),
        environment=describe_environment(device),
        name=file.path.stem,
        about=file.about,
        quick=quick,
        notes=notes,
        steps=list(steps.values()),
        tables=file.tables,
    )


def _given(options: Options) -> Settings:
    given: Settings = {"device": options.device} if options.device else {}
    if options.weights:
        given["weights"] = str(expanded(options.weights).absolute())
    if options.data:
        path = expanded(options.data)
        named = data_set_name(options.data) or options.data
        given["data"] = str(path.absolute()) if path.exists() else named
    return given


def _lacks(device: torch.device) -> set[str]:
    lacking = {
        "without_gpu": device.type == "cpu",
        "without_bf16": "bf16" not in devices.native_precisions(device),
    }
    return {condition for condition, holds in lacking.items() if holds}


def _settings(shared: Layers, given: Settings, entry: StepEntry, conditions: set[str]) -> Settings:
    settings: Settings = {}
    for layer in (*shared.under(conditions), given, *entry.layers.under(conditions)):
        recipe = settings.get("set", {}) | layer.get("set", {})
        if layer.keys() & {"weights", "weights_from"}:  # they replace any weights named before
            for key in ("weights", "weights_from"):
                settings.pop(key, None)
        settings |= layer | ({"set": recipe} if recipe else {})
    if "weights" in given and "pretrained" not in entry.layers.always:
        settings.pop("pretrained", None)
    if any("epochs" in layer for layer in entry.layers.under(conditions)):
        settings.setdefault("train", True)
    untrained = entry.run == "compare" and not settings.get("train")
    keys = [k for k in KEYS_OF_RUN[entry.run] if not (untrained and k in ("epochs", "schedule"))]
    return {key: settings[key] for key in keys if key in settings}


def _check(run: str, settings: Settings) -> None:
    if "target" not in settings:
        raise BadInput('there is no target. Add one at the top, such as target = "resnet20"')
    check_target(spec_of(run, settings))
    swept = sum(len(parse_sweep(sweep)) for sweep in settings.get("sweep", []))
    size_limits.VARIANTS.check(len(settings.get("variants", [])) + swept)
    size_limits.PAIRS.check(settings.get("pairs", 0))
    size_limits.STEPS.check(settings.get("steps", 0))
    if run == "compare" and not (settings.get("variants") or settings.get("sweep")):
        raise BadInput('a comparison needs variants, such as ["channels_last=on"], or a sweep')
    if settings.get("train") and settings.get("mode") == "infer":
        raise BadInput('it trains each variant, so it can\'t have mode = "infer"')
    if settings.get("batch_size", 0) > settings.get("subset", float("inf")):
        raise BadInput(f"batch_size is {settings['batch_size']}, more than the subset has")


def _checksums(settings: Settings) -> Settings:
    """So that a resumed study notices other code or weights under the same name."""
    target = settings["target"]
    paths = {"target": target.rpartition(":")[0] or target, "weights": settings.get("weights", "")}
    found = {}
    for key, path in paths.items():
        if Path(path).is_absolute():
            with Path(path).open("rb") as file:
                found[f"{key}_checksum"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return found
