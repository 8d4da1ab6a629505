"""The public functions that hand a result back for real use."""

import os
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotlap.basics.files import expanded
from hotlap.basics.temporary import TemporaryFolder
from hotlap.engines.runtimes import FILE_NAMES
from hotlap.errors import BadInput, unknown
from hotlap.knobs import registry
from hotlap.knobs.settings import mode_for
from hotlap.recipe import MODES, Mode, RecipeLike
from hotlap.results.folder import RESULT, read_record
from hotlap.results.models import Artifact
from hotlap.results.schema import Export, Training, Tuning
from hotlap.runners.hf.drop_in import drop_in
from hotlap.runners.hf.whole import load_whole
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner
from hotlap.targets.build import build_workload
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Workload


class Applied:
    """A workload with a recipe applied: the parts for a loop of your own, or its whole step."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.model: nn.Module = runner.model
        self.data: Iterable[Any] = runner.data
        #: None for inference.
        self.optimizer: torch.optim.Optimizer | None = runner.optimizer
        #: Does nothing unless the recipe has amp=fp16.
        self.scaler: torch.amp.GradScaler = runner.context.scaler
        self.device: torch.device = runner.device

    def step(self, batch: Any) -> Any:
        """The step that was measured: one update, giving the loss, or one inference."""
        return self._runner.step(batch)


def apply(recipe: RecipeLike, workload: Workload, *, mode: Mode | None = None) -> Applied:
    """Apply a recipe for real. This changes the workload's model, and the process's settings.

    `mode` defaults to the one that the recipe was tuned for. For a recipe of your own it is
    "infer" if a knob is for inference only, and otherwise "train".
    """
    if not isinstance(workload, Workload):
        raise BadInput(f"expected a hotlap.Workload, not {type(workload).__name__}")
    resolved = registry.resolve(recipe)
    mode = mode or resolved.mode or mode_for(resolved)
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    exports = TemporaryFolder("export")
    # It lasts as long as the model, which may export again at any call.
    weakref.finalize(workload.model, exports.remove)
    return Applied(Runner(workload, resolved, mode, exports.path, is_real=True))


def load(run: str | os.PathLike[str]) -> Any:
    """The model that `tune --mode infer`, `export` or `train --qat` saved: tensors in and out.

    `run` is the run folder, or one of the model files in it. A Hugging Face model keeps its
    `config`, its outputs' classes and `generate`.
    """
    path = expanded(run)
    folder = path.parent if path.is_file() else path
    record = read_record(folder)
    if isinstance(record, Tuning) and record.job.script:
        raise BadInput(f"{folder} holds a script's recipe: use it with hotlap run")
    if isinstance(record, Tuning) and record.job.mode == "infer":
        artifacts = [record.artifact] if record.artifact else []
    elif isinstance(record, Export) or (isinstance(record, Training) and record.plan.qat):
        artifacts = [model.artifact for model in record.models if model.artifact]
        artifacts.sort(key=lambda artifact: artifact.file != FILE_NAMES.get(artifact.kind))
    else:
        raise BadInput(
            f"{folder} holds no model: only tune --mode infer, export and train --qat save one. "
            "Use a training recipe with hotlap.apply(recipe, workload)."
        )
    if not artifacts or record.status != "complete":
        why = "the run didn't finish." if record.status != "complete" else record.notes[-1]
        raise BadInput(f"{folder} holds no model: {why}")
    if path == folder or path.name == RESULT:
        return _opened(artifacts[0], folder)
    by_name = {artifact.file: artifact for artifact in artifacts}
    if path.name not in by_name:
        raise unknown("model file", path.name, by_name)
    return _opened(by_name[path.name], folder)


def _opened(artifact: Artifact, folder: Path) -> Any:
    if artifact.kind == "safetensors":
        return load_whole(artifact, folder)
    return drop_in(artifact, folder) if artifact.pretrained else Predictor(artifact, folder)


def load_workload(
    target: str,
    *,
    mode: Mode = "train",
    data: str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    num_classes: int | None = None,
    normalize: str | None = None,
    input_shape: Sequence[int] | None = None,
    device: str | None = None,
    seed: int = 0,
    subset: int | None = None,
    pretrained: bool = False,
    freeze_backbone: bool = False,
    optimizer: str | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    max_new_tokens: int | None = None,
) -> Workload:
    """The workload that the command line builds from a target and these options."""
    spec = TargetSpec(
        target=target,
        mode=mode,
        data=data,
        weights=weights,
        batch_size=batch_size,
        image_size=image_size,
        num_classes=num_classes,
        normalize=normalize,
        input_shape=None if input_shape is None else tuple(input_shape),
        device=device,
        seed=seed,
        subset=subset,
        pretrained=pretrained,
        freeze_backbone=freeze_backbone,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        max_new_tokens=max_new_tokens,
    )
    return build_workload(spec)
