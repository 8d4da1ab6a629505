"""Running inference in another engine, in float or in int8."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines import half_precision, int8_search, onnx_export, onnx_files, tiny_maps
from hotlap.engines.int8 import Scheme
from hotlap.engines.onnx_layers import Layers
from hotlap.engines.runtimes import RUNTIMES
from hotlap.engines.session import Session, Setup, why_missing
from hotlap.engines.shapes import Tensors, fits, open_axes
from hotlap.engines.signature import Signature, flat_form
from hotlap.errors import HotlapError
from hotlap.knobs.base import NO_EFFECT, Candidate, Code
from hotlap.knobs.execution import engine_code
from hotlap.knobs.execution.converted import Converted
from hotlap.knobs.layers.dead_taps import DeadTaps
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.pytorch.calls import Forward, rehearsing
from hotlap.recipe import Value
from hotlap.report import text
from hotlap.results.models import Footprint, Node

_MOST_EXPORTS = 8


class Engine(Converted):
    name = "engine"
    summary = "Export the model and run it in another runtime"
    choices = ("torch", *RUNTIMES)
    modes = ("infer",)
    is_foreign = True
    # For `export` and QAT, to be set before the first call.
    unfused = False
    learned: int8_search.Learned | None = None

    @classmethod
    def carries_out(cls, value: Value) -> Mapping[str, tuple[str, ...]]:
        return RUNTIMES[str(value)].takes

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        runtime, device = RUNTIMES[str(value)], situation.device
        return runtime.why_unavailable(device) or why_missing(
            onnx_export.PACKAGES, runtime.extra_for(device)
        )

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        if situation.device == "cuda":
            half = Candidate("tensorrt", 4.0, along={"amp": "fp16"})
            found = [half, Candidate("tensorrt", 3.0), Candidate("onnxruntime", 2.0)]
            # PyTorch's convolutions use TF32 by default, so in full fp32 an engine may be behind.
            rounded = Candidate("onnxruntime", 2.2, along={"tf32": "on"})
            return [*found, rounded] if situation.is_native("tf32") else found
        found = [] if situation.is_onnx_file else [Candidate("onnxruntime", 3.0)]
        found.append(Candidate("openvino", 2.5))
        # On tiny maps an engine may be no faster than PyTorch until they are rewritten.
        if DeadTaps.candidates(situation) and situation.batch_size >= tiny_maps.SMALLEST_BATCH:
            found += [Candidate(name, 0.8 * gain, {"dead_taps": "on"}) for name, gain, _ in found]
        half = Candidate("openvino", 2.4, along={"amp": "bf16"})
        return [*found, half] if situation.is_native("bf16") else found

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        building = 20 + 0.3 * situation.modules if situation.device == "cuda" else 0
        return 3 + 0.03 * situation.modules + building

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return engine_code.lines(str(value), situation)

    def on_process(self) -> None:
        self.sessions: list[Session] = []
        self.choice: int8_search.Choice | None = None
        self._runtime, self._rewritten = RUNTIMES[self.value], 0
        self._by_shapes: dict[tuple[torch.Size, ...], Session] = {}
        self._samples: int8_search.Samples | None = None

    def convert(self, model: nn.Module, call: Call) -> tuple[Forward, Signature | None]:
        self._flat, _ = flat_form(model, call)
        return self._run, self._flat.signature

    def compilations(self) -> int:
        return sum(session.preparations for session in self.sessions)

    def described(self) -> str:
        return self.sessions[-1].described()

    def read_back_of(self, name: str) -> str:
        if name == "dead_taps":
            made = f"{self._rewritten} convolutions run as matrix products"
            return made if self._rewritten else f"{NO_EFFECT}no convolution is on a tiny map"
        if name in ("streams", "split"):
            pieces = max((session.most_pieces for session in self.sessions), default=1)
            whole = f"{NO_EFFECT}the batch is too small, or the export has a fixed size"
            return f"a batch runs as {pieces} pieces" if pieces > 1 else whole
        if name != "int8" or self.choice is None:
            return f"left to {self._runtime.title}"
        choice, footprint = self.choice, self.choice.footprint
        if not footprint.integer_kernels:
            return f"{NO_EFFECT}{self._runtime.title} runs no integer kernel for it"
        spared = ", ".join(map(text.layer_name, choice.float_layers))
        return (
            f"{footprint.integer_kernels} of {footprint.kernels} kernels are integer; "
            f"{text.memory(footprint.file_bytes)} instead of {text.memory(choice.float_bytes)}; "
            + choice.scheme.described()
            + (f" (the best of {choice.tries})" if choice.tries else "")
            + (f"; left in float: {spared}" if spared else "")
        )

    def footprint(self) -> Footprint | None:
        if self.choice:
            return self.choice.footprint
        return Footprint(file_bytes=self._file_bytes) if self.sessions else None

    def nodes(self, runs: int) -> list[Node]:
        if not self.sessions:
            return []
        session = self._by_shapes[tuple(tensor.shape for tensor in self._example)]
        return list(map(Layers(self._exported).row, session.kernels(self._example, runs)))

    def _run(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._by_shapes:
            fitting = (session for session in reversed(self.sessions) if session.accepts(tensors))
            self._by_shapes[shapes] = next(fitting, None) or self._export(tensors, shapes)
        return self._by_shapes[shapes](*tensors)

    def _export(self, tensors: Tensors, shapes: tuple[torch.Size, ...]) -> Session:
        """Sizes stay fixed, which is faster, until they are seen to change."""
        if len(self.sessions) == _MOST_EXPORTS:
            raise HotlapError("the input shapes keep changing, and the export needs fixed ones")
        context, seen = self.context, [*self._by_shapes, shapes]
        with rehearsing(self._flat.model):
            self._example = [tensor.detach().clone() for tensor in tensors]
            if "int8" in context.delegated:
                self._samples = self._samples or context.training_samples(
                    self._flat.signature, False
                )
                drawn = [*self._samples.calibration, *self._samples.selection]
                seen += [tuple(tensor.shape for tensor in each) for each in drawn]
            self._seen = list(dict.fromkeys(seen))
            path = onnx_export.export_onnx(
                self._flat, self._example, open_axes(seen), context.exports, self.unfused
            )
        if "dead_taps" in context.delegated:
            batch_size = next((len(tensor) for tensor in tensors if tensor.ndim), 1)
            path, self._rewritten = tiny_maps.with_matrix_products(path, batch_size)
        self._exported = path
        if self._samples:
            path = self._quantized(path)
        elif "amp" in context.delegated and self._runtime.is_strongly_typed:
            path = half_precision.converted(path)
        self._file_bytes = onnx_files.size_of(path)
        self.sessions.append(self._open(path))
        return self.sessions[-1]

    def _open(self, path: Path) -> Session:
        context = self.context
        setup = Setup(context.device, context.threads, context.delegated, self._seen)
        return self._runtime(path, setup, self._example)

    def _quantized(self, path: Path) -> Path:
        context, example = self.context, self._example

        def fitting() -> int8_search.Samples:
            """An export with fixed sizes can't take a short batch."""
            shapes, samples = [given.shape for given in onnx_files.inputs_of(path)], self._samples
            if not (samples and fits(shapes, samples.calibration[0])):
                samples = context.training_samples(self._flat.signature, True)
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
        folder = path.parent / "-".join(map(str, [self.value, *chosen_by.values()]))
        runs_on = f"{folder.name} {devices.device_name(context.device)} {devices.cpu_features()}"
        path, self.choice = int8_search.quantized(
            path, first, self._open, fitting, context.tolerance, folder, runs_on, self.learned
        )
        return path
