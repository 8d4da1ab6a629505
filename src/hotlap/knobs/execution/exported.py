"""A module in an engine: its exports, which are made as new sizes need them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from hotlap.engines import fusions, half_precision, int8_search, onnx_export, onnx_files, tiny_maps
from hotlap.engines.int8 import Scheme
from hotlap.engines.onnx_layers import Layers
from hotlap.engines.recorded_calls import RecordedCalls
from hotlap.engines.runtimes import RUNTIMES
from hotlap.engines.session import Session, Setup
from hotlap.engines.shapes import Tensors, fits, open_axes
from hotlap.engines.signature import Flat, WrongCall
from hotlap.knobs.base import Context
from hotlap.knobs.execution.forms import Form, NotYet, converting
from hotlap.machine import devices
from hotlap.results.models import Footprint, Node

_MOST_EXPORTS = 8
# The script waits for it, and so do the other trials of a search.
_SEARCH_SECONDS_IN_A_SCRIPT = 20.0


class Exported(Form):
    flat: Flat

    def __init__(
        self,
        context: Context,
        flat: Flat,
        engine: str,
        folder: Path,
        unfused: bool,
        learned: int8_search.Learned | None,
    ) -> None:
        super().__init__(context, flat)
        self._engine, self._runtime, self._folder = engine, RUNTIMES[engine], folder
        self._unfused, self._learned = unfused, learned
        # A script's models may be on different devices.
        self._device = devices.device_of(flat) if context.is_script else context.device
        self.sessions: list[Session] = []
        self.choice: int8_search.Choice | None = None
        self.rewritten = 0
        self._by_shapes: dict[tuple[torch.Size, ...], Session] = {}
        self._samples: int8_search.Samples | None = None
        self._recorded: RecordedCalls | None = None
        if context.is_script and "int8" in context.delegated:
            self._recorded = RecordedCalls(folder, context.tolerance, context.is_real)

    def run_flat(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        shapes = tuple([tensor.shape for tensor in tensors])
        if (session := self._by_shapes.get(shapes)) is None:
            fitting = (each for each in reversed(self.sessions) if each.accepts(tensors))
            session = self._by_shapes[shapes] = next(fitting, None) or self._export(tensors)
        before = session.preparations
        outputs = session(*tensors)
        self.preparations += session.preparations - before
        return outputs

    def described(self) -> str:
        return self.sessions[-1].described()

    def footprint(self) -> Footprint:
        return self.choice.footprint if self.choice else Footprint(file_bytes=self._file_bytes)

    def nodes(self, runs: int) -> list[Node]:
        kernels = self.sessions[-1].kernels(self._example, runs)
        nodes = list(map(Layers(self._exported).row, kernels))
        for node in nodes if self.path else ():
            node.layers = [f"{self.path}.{layer}".rstrip(".") for layer in node.layers]
        return nodes

    def _export(self, tensors: Tensors) -> Session:
        """Sizes stay fixed, which is faster, until they are seen to change."""
        if len(self.sessions) == _MOST_EXPORTS:
            raise WrongCall("the input shapes keep changing, and the export needs fixed ones")
        recorded = None if self.sessions else self._recorded
        if recorded and not recorded.add(tensors, is_last=self.context.ends_preparing):
            raise NotYet
        with converting(self.flat.model):
            # From the first call, so that a run that finds the calls recorded exports the same.
            session = self._session_for(recorded.first(self._device) if recorded else tensors)
        self.sessions.append(session)
        self.preparations += 1
        return self._export(tensors) if recorded and not session.accepts(tensors) else session

    def _session_for(self, tensors: Tensors) -> Session:
        delegated, calls = self.context.delegated, [tensors]
        self._example = [tensor.detach().clone() for tensor in tensors]
        if "int8" in delegated:
            self._samples = self._samples or self._draw(whole_batches=False)
            calls += [*self._samples.calibration, *self._samples.selection]
        seen = [*self._by_shapes, *(tuple(tensor.shape for tensor in call) for call in calls)]
        self._seen = list(dict.fromkeys(seen))
        axes = open_axes([*seen, _longer(tensors)] if self.context.is_script else seen)
        path = onnx_export.export_onnx(self.flat, self._example, axes, self._folder, self._unfused)
        if "dead_taps" in delegated:
            batch_size = next((len(tensor) for tensor in tensors if tensor.ndim), 1)
            path, self.rewritten = tiny_maps.with_matrix_products(path, batch_size)
        self._exported = path
        if self._fuses:
            path = fusions.with_fused_attention(path, self._example)
        if self._samples:
            path = self._quantized(path)
        elif "amp" in delegated and self._runtime.is_strongly_typed:
            path = half_precision.converted(path)
        self._file_bytes = onnx_files.size_of(path)
        return self._open(path)

    @property
    def _fuses(self) -> bool:
        """Only a script's file is never handed back, to be opened in some other runtime."""
        is_fit = self._engine == "onnxruntime" and self._device.type == "cpu"
        return is_fit and self.context.is_script and self.context.delegated.get("int8") != "static"

    def _draw(self, whole_batches: bool) -> int8_search.Samples:
        if self._recorded:
            return self._recorded.samples(self.flat.signature, whole_batches, self._device)
        return self.context.training_samples(self.flat, whole_batches)

    def _open(self, path: Path) -> Session:
        setup = Setup(self._device, self.context.threads, self.context.delegated, self._seen)
        return self._runtime(path, setup, self._example)

    def _quantized(self, path: Path) -> Path:
        context, example = self.context, self._example

        def fitting() -> int8_search.Samples:
            """An export with fixed sizes can't take a short batch."""
            shapes, samples = [given.shape for given in onnx_files.inputs_of(path)], self._samples
            if not (samples and fits(shapes, samples.calibration[0])):
                samples = self._draw(whole_batches=True)
            calibration, selection = (
                [each for each in group if fits(shapes, each)] or [example]
                for group in (samples.calibration, samples.selection)
            )
            whole = list(map(id, selection)) == list(map(id, samples.selection))
            if whole:
                return replace(samples, calibration=calibration)
            return int8_search.Samples(calibration, selection, lambda *_: None)

        first = Scheme(
            dynamic=context.delegated["int8"] == "dynamic",
            symmetric=self._runtime.is_strongly_typed,
        )
        # How a batch is split doesn't change the choice.
        chosen_by = {k: v for k, v in context.delegated.items() if k in ("int8", "amp")}
        folder = path.parent / "-".join(map(str, [self._engine, *chosen_by.values()]))
        runs_on = f"{folder.name} {devices.device_name(self._device)} {devices.cpu_features()}"
        tolerance = self._recorded.tolerance if self._recorded else context.tolerance
        seconds = _SEARCH_SECONDS_IN_A_SCRIPT if context.is_script else math.inf
        path, self.choice = int8_search.quantized(
            path, first, self._open, fitting, tolerance, folder, runs_on, self._learned, seconds
        )
        return path


def _longer(tensors: Tensors) -> list[torch.Size]:
    """Their shapes with one more token. Texts nearly always differ in length, and waiting to see
    that would cost a second export."""
    tokens = {t.shape for t in tensors if t.ndim == 2 and not t.is_floating_point()}
    shapes = (tensor.shape for tensor in tensors)
    return [torch.Size([s[0], s[1] + 1, *s[2:]]) if s[:2] in tokens else s for s in shapes]
