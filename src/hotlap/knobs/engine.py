"""Running inference in another engine."""

import torch
from torch import nn

from hotlap.calls import Forward, rehearsing
from hotlap.data.batches import Call
from hotlap.engines import onnx_export
from hotlap.engines.onnx_runtime import PROVIDERS, Session, import_runtime
from hotlap.engines.shapes import Tensors, open_axes
from hotlap.engines.signature import Signature, flat_form
from hotlap.errors import HotlapError
from hotlap.knobs.base import Candidate, Code
from hotlap.knobs.converted import Converted
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value

_MOST_EXPORTS = 8


class Engine(Converted):
    name = "engine"
    summary = "Export the model and run it in another runtime"
    choices = ("torch", "onnxruntime")
    modes = ("infer",)
    is_foreign = True

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if missing := onnx_export.missing_packages():
            return f"{', '.join(missing)} not installed: {onnx_export.INSTALL}"
        if situation.device not in PROVIDERS:
            return f"ONNX Runtime is not set up for {situation.device}"
        provider = PROVIDERS[situation.device]
        if (
            situation.device == "cuda"
            and provider not in import_runtime().get_available_providers()
        ):
            return "this ONNX Runtime is built without CUDA: pip install onnxruntime-gpu"
        return None

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        return [Candidate("onnxruntime", 3.0)]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return 3 + 0.03 * situation.modules

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        threads = min(situation.threads, situation.cores)
        return Code(
            imports=("onnxruntime",),
            model=(
                "options = onnxruntime.SessionOptions()",
                f"options.intra_op_num_threads = {threads}",
                f'session = onnxruntime.InferenceSession("{onnx_export.FILE}", options, '
                f'["{PROVIDERS[situation.device]}"])',
                'model = lambda x: torch.from_numpy(session.run(None, {"input0": '
                "x.numpy(force=True)})[0])",
            ),
        )

    def on_process(self) -> None:
        self.sessions: list[Session] = []
        self._by_shapes: dict[tuple[torch.Size, ...], Session] = {}

    def convert(self, model: nn.Module, call: Call) -> tuple[Forward, Signature | None]:
        self._flat, _ = flat_form(model, call)
        return self._run, self._flat.signature

    def compilations(self) -> int:
        return len(self.sessions)

    def described(self) -> str:
        session = self.sessions[-1]
        return f"{session.provider}, threads: {session.threads}"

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
        axes = open_axes([*self._by_shapes, shapes])
        with rehearsing(self._flat.model):
            examples = [tensor.detach().clone() for tensor in tensors]
            path = onnx_export.export_onnx(self._flat, examples, axes, self.context.scratch)
        self.sessions.append(Session(path, self.context.device, self.context.threads))
        return self.sessions[-1]
