"""`train --qat`: the float and post-training files before it, and the int8 file after it."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from hotlap.basics.defaults import TOLERANCE
from hotlap.basics.files import replacing
from hotlap.basics.temporary import TemporaryFolder
from hotlap.engines.int8 import Scheme
from hotlap.engines.int8_search import Learned
from hotlap.engines.onnx_export import PACKAGES
from hotlap.engines.session import why_missing
from hotlap.errors import BadInput
from hotlap.knobs import registry
from hotlap.recipe import Value
from hotlap.results.models import SavedModel
from hotlap.runners.evaluation import evaluate
from hotlap.runners.exporting import Exporter
from hotlap.runners.runner import Runner
from hotlap.training.fake_quantization import FakeQuantization

_FLOAT, _POST_TRAINING, _TRAINED = "model-float", "model-post-training", "model"
FILES = [f"{stem}.onnx" for stem in (_FLOAT, _POST_TRAINING, _TRAINED)]
# Of a rate that is meant for training from scratch.
_FINE_TUNING_RATE = 0.01
_SECONDS_TO_SEE_LEARNING = 2.0


def check_qat(recipe: dict[str, Value]) -> None:
    if missing := why_missing(PACKAGES, "onnx"):
        raise BadInput(f"--qat ends in an ONNX file, but {missing}")
    if backends := [knob.name for knob in registry.switched_on(recipe) if knob.role.is_backend]:
        raise BadInput(f"--qat trains in eager PyTorch, so it can't go with {backends[0]}")


class Qat:
    """Its state is plain enough for a checkpoint."""

    def __init__(self, runner: Runner, folder: Path, score: bool) -> None:
        self._runner, self._folder, self._score = runner, folder, score
        self.scheme, self.fine_tunes = Scheme(), True
        self._ranges: dict[str, Any] = {}

    def begin(self) -> list[SavedModel]:
        """Save the model as it is, and learn which scheme suits it and this machine."""
        runner = self._runner
        if not FakeQuantization(runner.model, False).layers:
            raise BadInput("--qat needs a model with convolutions or linear layers")
        before = evaluate(runner, seconds=_SECONDS_TO_SEE_LEARNING)
        self.fine_tunes = before is None or before.trained
        return [self._save("float", _FLOAT, {}), self._save("post-training int8", _POST_TRAINING)]

    def lower_rate(self) -> None:
        assert self._runner.optimizer
        if self.fine_tunes:
            for group in self._runner.optimizer.param_groups:
                group["lr"] *= _FINE_TUNING_RATE

    def state(self) -> dict[str, Any]:
        ranges = {path: limits.cpu() for path, limits in self._ranges.items()}
        scheme = msgspec.to_builtins(self.scheme)
        return {"scheme": scheme, "fine_tunes": self.fine_tunes, "ranges": ranges}

    def restore(self, state: dict[str, Any]) -> None:
        self.scheme = msgspec.convert(state["scheme"], Scheme)
        self.fine_tunes, self._ranges = state["fine_tunes"], dict(state["ranges"])

    @contextmanager
    def rounding(self) -> Iterator[None]:
        """Within the block the model rounds. A trained one keeps its batch-norm statistics."""
        model = self._runner.model
        fake = FakeQuantization(model, self.scheme.seven_bit_weights)
        fake.ranges = self._ranges
        norms = [m for m in model.modules() if getattr(m, "track_running_stats", False)]
        frozen = [norm for norm in norms if norm.training and self.fine_tunes]
        try:
            for norm in frozen:
                norm.training = False
            with fake.applied():
                yield
        finally:
            for norm in frozen:
                norm.training = True

    def finish(self) -> SavedModel:
        ranges = {path: (float(low), float(high)) for path, (low, high) in self._ranges.items()}
        return self._save("QAT int8", _TRAINED, learned=Learned(self.scheme, ranges))

    def _save(
        self,
        name: str,
        stem: str,
        recipe: dict[str, Value] | None = None,
        learned: Learned | None = None,
    ) -> SavedModel:
        workload = copy.copy(self._runner.workload)
        workload.model, workload.loss = copy.deepcopy((workload.model, workload.loss))
        workload.optimizer = None
        recipe = {"int8": "static"} if recipe is None else recipe
        with TemporaryFolder() as scratch:
            exporter = Exporter(workload, recipe, "onnx", scratch, TOLERANCE)
            exporter.engine.learned = learned or Learned()
            saved = exporter.save(scratch, stem, self._score, judged=False)
            assert saved.artifact
            for file in saved.artifact.files:
                with replacing(self._folder / file) as partial:
                    shutil.move(scratch / file, partial)
        if choice := exporter.engine.choice:
            self.scheme = choice.scheme
        saved.name = name
        return saved
