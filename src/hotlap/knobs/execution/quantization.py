"""int8 inference. The engine carries it out."""

from typing import ClassVar

from hotlap.knobs.base import Code, Knob
from hotlap.knobs.opportunities import (
    Opportunity,
    engine_gain,
    full_precision,
    gain_of,
)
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
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        products = full_precision(situation)
        forms = [("tensorrt", "static", 0.5)]
        if situation.device != "cuda":
            forms = [("openvino", "static", 0.7), ("onnxruntime", "static", 0.55)]
            forms += [("onnxruntime", "dynamic", 0.6)] * situation.is_mostly_linear
        return [
            Opportunity(
                {"engine": engine, cls.name: form},
                engine_gain(situation, engine) * gain_of(part * products.share),
                products,
            )
            for engine, form, part in forms
        ]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return 5 + 0.08 * situation.modules + situation.parameters / 1.5e6

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=("# The saved model file is in int8 already.",))
