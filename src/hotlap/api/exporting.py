"""`export`, for the command line and for Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

from hotlap.api.result import Result
from hotlap.api.run import Request, check_tolerance, running
from hotlap.data import sources
from hotlap.engines.runtimes import BY_KIND, FILE_NAMES, RUNTIMES
from hotlap.errors import BadInput, HotlapError, unknown
from hotlap.knobs import registry
from hotlap.processes.hangs import FIRST_CALL_SECONDS, patience
from hotlap.processes.workers import WorkerFailed
from hotlap.recipe import Value
from hotlap.results.models import FileKind, SavedModel
from hotlap.results.schema import Export, timestamp
from hotlap.runners.exporting import Exporter
from hotlap.runners.runner import Runner
from hotlap.runners.startup import Description, blaming_shape_option, describe
from hotlap.targets.build import refuse_script
from hotlap.targets.packing import PackedJob

_KINDS: tuple[FileKind, ...] = get_args(FileKind)
_SPELLINGS = {"onnxruntime": "onnx", "jit": "torchscript", "xml": "openvino", "ir": "openvino"}
_CHECKING_STEPS, _STEPS_OF_A_STREAM = 100, 10_000


def run_export(request: Request, formats: Sequence[str], unfused: bool, tolerance: float) -> Result:
    """A format that fails costs its own row. It is an error if none is left."""
    recipe, limit = request.base_recipe(), request.timeout or FIRST_CALL_SECONDS
    refuse_script(request.spec)
    request.spec.refuse("max_new_tokens", reason="a file holds one pass. tune saves a generator")
    check_tolerance(tolerance)
    kinds = _kinds(formats, recipe)
    if request.spec.target.lower().endswith(".onnx") and not set(kinds) <= BY_KIND.keys():
        raise BadInput("pt2 and torchscript need a PyTorch model, and the target is an ONNX file")
    if unfused and (kinds != ["onnx"] or registry.delegated(recipe)):
        raise BadInput("--unfused is for reading a float ONNX graph, so it goes with nothing else")
    if request.out and Path(request.out).suffix in {Path(n).suffix for n in FILE_NAMES.values()}:
        raise BadInput(f"--out is the folder that will hold {FILE_NAMES[kinds[0]]}, not a file")
    with running(replace(request, spec=replace(request.spec, mode="infer"))) as run:
        about, seconds = run.workers.once(limit, _described, run.packed, run.workers.scratch)
        limit = request.timeout or FIRST_CALL_SECONDS + patience(seconds)
        record = Export(
            started=timestamp(),
            environment=about.environment,
            job=about.job,
            recipe=dict(recipe),
        )
        if "amp" in recipe and kinds != ["tensorrt"]:
            record.notes.append("amp is no part of these files: only a TensorRT engine holds it.")
        for kind in kinds:
            if record.made_files():
                run.keep(record)
            request.progress(f"Exporting and checking {kind}")
            job = _Job(run.packed, recipe, kind, run.workers.scratch, tolerance, unfused)
            try:
                record = run.workers.once(limit, job.add_to, record, run.staging)
            except HotlapError as error:
                if isinstance(error, BadInput) and len(kinds) == 1:
                    raise
                reason = error.placed_reason if isinstance(error, WorkerFailed) else str(error)
                record.models.append(SavedModel(name=kind, reason=reason))
        if not record.made_files():
            reasons = "; ".join(f"{model.name}: {model.reason}" for model in record.models)
            raise HotlapError(f"nothing was exported. {reasons}")
        return run.finish(record)


def _kinds(formats: Sequence[str], recipe: Mapping[str, Value]) -> list[FileKind]:
    words = [word.strip(" .").lower() for each in formats for word in each.split(",")]
    names = [_SPELLINGS.get(word, word) for word in words if word]
    for name in names:
        if name not in _KINDS:
            raise unknown("format", name, _KINDS)
    runtime = RUNTIMES.get(str(recipe.get("engine")), BY_KIND["onnx"])
    return cast(list[FileKind], list(dict.fromkeys(names))) or [runtime.kind]


def _described(packed: PackedJob, scratch: Path) -> tuple[Description, float]:
    """And a guess at the seconds of all the steps that checking a file takes."""
    runner = Runner(packed.open(), {}, "infer", scratch)
    with blaming_shape_option(runner.origin):
        first, batches = runner.advance(1), _CHECKING_STEPS
        if (held_out := runner.workload.val_data) is not None:
            batches += sources.epoch_length(held_out) or _STEPS_OF_A_STREAM
        return describe(runner, first.samples, packed.spec.seed), batches * first.seconds


@dataclass
class _Job:
    """One format, in a worker of its own."""

    packed: PackedJob
    recipe: Mapping[str, Value]
    kind: FileKind
    scratch: Path
    tolerance: float
    unfused: bool

    def add_to(self, record: Export, folder: Path) -> Export:
        workload = self.packed.open()
        exporter = Exporter(workload, self.recipe, self.kind, self.scratch, self.tolerance)
        if self.unfused:
            exporter.engine.unfused = True
        record.models.append(exporter.save(folder, keeps_weights=True))
        for name, effect in exporter.runner.settings.read_back().items():
            if name != "engine":
                key = name if len(record.models) == 1 else f"{name} ({self.kind})"
                record.effects[key] = effect
        record.score = exporter.in_pytorch.score() if exporter.in_pytorch else record.score
        return record
