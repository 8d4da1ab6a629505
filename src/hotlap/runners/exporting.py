"""A workload's model as one file, which is kept only if it does what PyTorch does."""

import itertools
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from hotlap.data import batches, sources
from hotlap.engines.runtimes import BY_KIND, RUNTIMES
from hotlap.engines.signature import WrongCall
from hotlap.errors import Rejected
from hotlap.knobs import registry
from hotlap.knobs.base import Role
from hotlap.knobs.execution.engine import Engine
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import Forward, calling, rehearsing
from hotlap.pytorch.closeness import least_exact_bound, worst_gap
from hotlap.pytorch.tensors import snapshot, tensors_in
from hotlap.recipe import Value
from hotlap.results.models import Artifact, FileKind, Footprint, SavedModel
from hotlap.runners.artifact import model_calls, save_artifact
from hotlap.runners.evaluation import Evaluation, check_metric, evaluate
from hotlap.runners.hf.saving import with_weights
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner
from hotlap.runners.startup import blaming_shape_option
from hotlap.runners.sweeping import allowed_error
from hotlap.workload import Workload, move_to

_BATCH_SIZES = (1, 2, 7)
_OWN_BATCHES = 3
_SWEEP_SECONDS = 10.0


def recipe_for(kind: FileKind, recipe: Mapping[str, Value]) -> dict[str, Value]:
    """The format decides the backend, whichever the recipe has. Only TensorRT's file holds AMP."""
    knobs = registry.all_knobs()
    kept = {name: value for name, value in recipe.items() if not knobs[name].role.is_backend}
    if kind != "tensorrt":
        kept.pop("amp", None)
    if kind not in ("onnx", "openvino"):
        kept = {name: value for name, value in kept.items() if knobs[name].role is not Role.SERVING}
    if kind == "torchscript" and "torchscript" in recipe:
        kept["torchscript"] = recipe["torchscript"]
    engine = next((name for name, runtime in RUNTIMES.items() if runtime.kind == kind), "torch")
    return kept | {"engine": engine}


class Exporter:
    def __init__(
        self,
        workload: Workload,
        recipe: Mapping[str, Value],
        kind: FileKind,
        scratch: Path,
        tolerance: float,
    ) -> None:
        recipe = recipe_for(kind, recipe)
        if kind in ("onnx", "openvino"):  # these files suit any device, and any machine has a CPU
            move_to(workload, torch.device("cpu"))
            knobs = registry.all_knobs()
            recipe = {k: v for k, v in recipe.items() if k != "device" and not knobs[k].is_for_cuda}
        self.runner = Runner(workload, recipe, "infer", scratch, tolerance=tolerance)
        self._kind, self._tolerance = kind, tolerance
        self._approximate = "approximate" in registry.risks(recipe, {}, "infer")
        self._scored = self._approximate or bool(registry.model_changes(recipe))
        self.in_pytorch: Evaluation | None = None

    @property
    def engine(self) -> Engine:
        backend = self.runner.settings.backend
        assert isinstance(backend, Engine)
        return backend

    def save(
        self,
        folder: Path,
        stem: str = "model",
        score: bool = True,
        judged: bool = True,
        keeps_weights: bool = False,
    ) -> SavedModel:
        """Unless it is `judged`, a quantized file is kept whatever it loses."""
        runner, saved = self.runner, SavedModel(name=self._kind)
        with seeded(0):
            own = list(itertools.islice(sources.endless(runner.data), _OWN_BATCHES))
        with blaming_shape_option(runner.origin):
            expected = [(batch, self._outputs(batch, None)) for batch in own]
        expected += self._at_other_sizes(own[0])
        calls = model_calls(runner, own)
        runner.settings.read_back()
        if not any(outputs for _, outputs in expected):
            raise Rejected("the model returns no tensor, so a file of it can't be checked")
        if self._scored and judged:
            self.in_pytorch = self._evaluate(None)
        has_metric = bool(self.in_pytorch and self.in_pytorch.trained)
        bound = allowed_error(runner.context, has_metric, self._tolerance)
        if self._approximate and not judged:
            bound = math.inf

        def verify(artifact: Artifact) -> None:
            predict = Predictor(artifact, folder, compiled=False)
            self._compare(predict, expected, saved, bound)
            if score and (self._scored or not judged) and (found := self._evaluate(predict, saved)):
                saved.score = found.score() if math.isfinite(found.value) else None
                if self._approximate and self.in_pytorch and self.in_pytorch.trained:
                    check_metric(found, self.in_pytorch, self._tolerance)

        saved.artifact = save_artifact(
            runner, calls, folder, verify, self._kind, stem, bound, _SWEEP_SECONDS
        )
        size = sum((folder / name).stat().st_size for name in saved.artifact.files)
        footprint = self.engine.footprint() if self._kind in BY_KIND else None
        saved.footprint = msgspec.structs.replace(
            footprint or Footprint(file_bytes=0), file_bytes=size
        )
        if keeps_weights:
            saved.artifact = with_weights(saved.artifact, runner.model, calls[0], folder)
        return saved

    def _at_other_sizes(self, batch: Any) -> list[tuple[Any, list[torch.Tensor]]]:
        found = []
        for size in _BATCH_SIZES:
            try:
                resized = batches.repeated(batch, size)
                found.append((resized, self._outputs(resized, None)))
            except Exception:  # the model itself can't take this size
                continue
        return found

    def _compare(
        self,
        predict: Forward,
        expected: list[tuple[Any, list[torch.Tensor]]],
        saved: SavedModel,
        bound: float,
    ) -> None:
        errors: dict[int, float] = {}
        saved.reason = ""
        for index, (batch, outputs) in enumerate(expected):
            size = batches.count_samples(batch)
            try:
                gap = worst_gap(self._outputs(batch, predict), outputs)
            except WrongCall as refusal:
                if not index:
                    raise
                saved.reason = f"Its sizes are fixed: {refusal}."
                continue
            allowed = max(bound, least_exact_bound(outputs))
            if gap.error > allowed or math.isinf(gap.error):
                raise Rejected(f"at batch size {size}, {gap.described(allowed)}")
            errors[size] = max(gap.error, errors.get(size, 0.0))
        saved.errors = dict(sorted(errors.items()))

    def _outputs(self, batch: Any, call: Forward | None) -> list[torch.Tensor]:
        """All that the step gets from `call` in the model's place, or from the model for None."""
        runner, outputs = self.runner, list[torch.Tensor]()

        def noting(*args: Any, **kwargs: Any) -> Any:
            output = (call or runner.model._call_impl)(*args, **kwargs)
            outputs.extend(tensors_in(snapshot(output)))
            return output

        with seeded(0), torch.no_grad(), rehearsing(runner.model), calling(runner.model, noting):
            runner.infer(runner.transfer(snapshot(batch)))
        return outputs

    def _evaluate(self, call: Forward | None, saved: SavedModel | None = None) -> Evaluation | None:
        one_size = saved and (saved.reason or self._kind == "tensorrt")
        size = max(saved.errors) if saved and one_size else None
        with calling(self.runner.model, call):
            return evaluate(self.runner, most_batches=sys.maxsize, piece_size=size)
