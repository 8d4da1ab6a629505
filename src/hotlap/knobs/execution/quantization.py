"""int8 inference. The engine carries it out."""

from typing import ClassVar

from hotlap.knobs.base import Candidate, Code, Knob
from hotlap.knobs.situation import Situation
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk


class Int8(Knob):
    name = "int8"
    summary = "Quantize for an engine (ONNX Runtime if none is named), calibrated on training data"
    choices = ("off", "static", "dynamic")
    modes = ("infer",)
    order = 61
    needs: ClassVar = {"engine": "onnxruntime"}

    @classmethod
    def parse(cls, value: Value) -> Value:
        return super().parse("static" if value in ("on", 1) else value)

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "approximate"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device == "cuda" and situation.engine == "onnxruntime":
            return "ONNX Runtime has no int8 kernels on CUDA: use engine=tensorrt, or --device cpu"
        return None

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        if situation.device == "cuda":
            return [Candidate("static", 3.5, along={"engine": "tensorrt"})]
        found = [
            Candidate("static", 4.0, along={"engine": "openvino"}),
            Candidate("static", 3.5, along={"engine": "onnxruntime"}),
        ]
        dynamic = Candidate("dynamic", 3.6, along={"engine": "onnxruntime"})
        return [*found, dynamic] if situation.is_mostly_linear else found

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return 5 + 0.08 * situation.modules + situation.parameters / 1.5e6

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=("# The saved model file is in int8 already.",))
