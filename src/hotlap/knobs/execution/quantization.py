"""int8 inference: in an engine, which carries it out, or in PyTorch's own linear layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from hotlap.knobs import registry
from hotlap.knobs.base import Code
from hotlap.knobs.layers.eager_calls import is_eager
from hotlap.knobs.layers.eager_rewrite import EagerRewrite
from hotlap.knobs.layers.rewriting import Rewrite
from hotlap.knobs.opportunities import Opportunity, engine_gain, full_precision, gain_of
from hotlap.knobs.recording import Operator
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.quantized.layers import NARROWEST, Int8Layers, Tally
from hotlap.quantized.products import why_no_kernel
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk

_LEAST_SHARE = 0.1


class Int8(EagerRewrite):
    name = "int8"
    summary = "Quantize for an engine (ONNX Runtime if none is named), or eager linear layers"
    choices = ("off", "static", "dynamic", "eager")
    modes = ("infer",)
    needs_hotlap = True

    @classmethod
    def parse(cls, value: Value) -> Value:
        return super().parse("static" if value in ("on", 1) else value)

    @classmethod
    def needs_for(cls, value: Value) -> Mapping[str, Value]:
        return {} if value == "eager" else {"engine": "onnxruntime"}

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "approximate"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if value == "eager":
            return _why_not_eager(situation)
        if situation.device == "cuda" and situation.engine == "onnxruntime":
            return "ONNX Runtime has no int8 kernels on CUDA: use engine=tensorrt, or --device cpu"
        return None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        products = full_precision(situation)
        forms = [("tensorrt", "static", 0.5)]
        if situation.device != "cuda":
            # The ranges in a transformer vary too much to be calibrated, and finding so is slow.
            is_text = bool((step := situation.recording.step) and step.tokens)
            forms = [("openvino", "static", 0.7), ("onnxruntime", "static", 0.55)]
            forms = [(engine, form, part / (1 + is_text)) for engine, form, part in forms]
            forms += [("onnxruntime", "dynamic", 0.6)] * situation.is_mostly_linear
        found = [
            Opportunity(
                {"engine": engine, cls.name: form},
                engine_gain(situation, engine) * gain_of(part * products.share),
                products,
            )
            for engine, form, part in forms
        ]
        # A workload is handed back as a file, and an engine's file holds its int8 itself.
        linear = situation.recording.share(_is_linear_layer)
        if situation.is_script and situation.device == "cpu" and linear > _LEAST_SHARE:
            found.append(Opportunity({cls.name: "eager"}, gain_of(0.75 * linear), products))
        return found

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        if situation.settings.get(cls.name) == "eager":
            return situation.parameters / 2e8
        return 5 + 0.08 * situation.modules + situation.parameters / 1.5e6

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        if value == "eager":
            line = 'hotlap.use("int8=eager")  # it has no short form'
            return Code(imports=("hotlap",), process=(line,))
        return Code(process=("# The saved model file is in int8 already.",))

    def on_process(self) -> None:
        super().on_process()
        self._tally = Tally()

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        layers, aten = Int8Layers(model, self._tally), torch.ops.aten
        # An exported program calls the operators themselves.
        rewrites: dict[Any, Rewrite] = {
            **dict.fromkeys((F.linear, aten.linear.default), _if_eager(layers.linear)),
            **dict.fromkeys((torch.addmm, aten.addmm.default), _if_eager(layers.addmm)),
        }
        rewritten = self.rewriting(forward, model, rewrites)

        def in_int8(*args: Any, **kwargs: Any) -> Any:
            if is_eager():
                layers.refresh()
            return rewritten(*args, **kwargs)

        return forward if rewritten is forward else in_int8

    def read_back(self) -> str:
        tally = self._tally
        if not tally.in_int8:
            return self.no_effect(tally.obstacle or "no wide fp32 linear layer ran")
        share = tally.in_int8 / (tally.in_int8 + tally.in_float)
        effect = f"{share:.0%} of the linear layers' work is integer"
        return "; ".join(filter(None, [effect, tally.obstacle]))


def _why_not_eager(situation: Situation) -> str | None:
    if situation.device != "cpu":
        return "int8=eager is for the CPU"
    for name in situation.settings:
        if name == "amp" or registry.find_knob(name).role.is_backend:
            return f"int8=eager is for eager fp32, so it doesn't go with {name}"
    lacking = why_no_kernel()
    return lacking and f"int8=eager needs {lacking}: try int8=dynamic"


def _if_eager(rewrite: Rewrite) -> Rewrite:
    return lambda *args, **kwargs: rewrite(*args, **kwargs) if is_eager() else None


def _is_linear_layer(operator: Operator) -> bool:
    return bool((sizes := operator.matrix_sizes) and min(sizes[1:]) >= NARROWEST)
