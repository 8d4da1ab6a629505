"""Running inference in another engine, in float or in int8."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from hotlap.data.batches import Call
from hotlap.engines import int8_search, onnx_export
from hotlap.engines.runtimes import RUNTIMES
from hotlap.engines.session import Session, why_missing
from hotlap.engines.signature import flat_form, flat_like
from hotlap.knobs.base import NO_EFFECT, Code, Role
from hotlap.knobs.execution import engine_code
from hotlap.knobs.execution.converted import Converted
from hotlap.knobs.execution.exported import Exported
from hotlap.knobs.execution.forms import Form, converting
from hotlap.knobs.opportunities import (
    Opportunity,
    eager_execution,
    engine_gain,
    full_precision,
    gain_of,
)
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.report import text
from hotlap.results.models import Footprint, Node


class Engine(Converted):
    name = "engine"
    summary = "Export the model and run it in another runtime"
    choices = ("torch", *RUNTIMES)
    modes = ("infer",)
    role = Role.ENGINE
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
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        eager, products = eager_execution(situation), full_precision(situation)

        def plain(engine: str) -> Opportunity:
            return Opportunity({cls.name: engine}, engine_gain(situation, engine), eager)

        def rounded(engine: str, part: float, **precision: Value) -> Opportunity:
            gain = engine_gain(situation, engine) * gain_of(part * products.share)
            return Opportunity({**precision, cls.name: engine}, gain, products)

        if situation.device == "cuda":
            found = [plain("tensorrt"), plain("onnxruntime"), rounded("tensorrt", 0.6, amp="fp16")]
            # PyTorch's convolutions use TF32 by default, so in full fp32 an engine may be behind.
            return found + [rounded("onnxruntime", 0.2, tf32="on")] * situation.is_native("tf32")
        found = [plain("onnxruntime")] * (not situation.is_onnx_file) + [plain("openvino")]
        return found + [rounded("openvino", 0.6, amp="bf16")] * situation.is_native("bf16")

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        building = 20 + 0.3 * situation.modules if situation.device == "cuda" else 0
        return 4 + 0.07 * situation.modules + building

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return engine_code.lines(str(value), situation)

    def convert(self, model: nn.Module, call: Call, output: Any, key: str) -> Form:
        if output is None:
            with converting(model):
                flat, _ = flat_form(model, call)
        else:
            flat = flat_like(model, call, output)
        folder = self.context.exports / key
        return Exported(self.context, flat, self.value, folder, self.unfused, self.learned)

    @property
    def sessions(self) -> list[Session]:
        """Of the whole model."""
        whole = self.whole
        assert isinstance(whole, Exported)
        return whole.sessions

    @property
    def choice(self) -> int8_search.Choice | None:
        return next((export.choice for export in self._exports), None)

    @property
    def _exports(self) -> list[Exported]:
        return [form for form in self.forms if isinstance(form, Exported)]

    def read_back_of(self, name: str) -> str:
        title, exports = RUNTIMES[self.value].title, self._exports
        if name == "dead_taps" and exports:
            count = sum(export.rewritten for export in exports)
            made = f"{text.plural(count, 'convolution')} run as matrix products"
            return made if count else f"{NO_EFFECT}no convolution is on a tiny map"
        if name in ("streams", "split") and exports:
            pieces = max(session.most_pieces for each in exports for session in each.sessions)
            whole = f"{NO_EFFECT}the batch is too small, or the export has a fixed size"
            return f"a batch runs as {pieces} pieces" if pieces > 1 else whole
        if name != "int8" or (choice := self.choice) is None:
            return f"left to {title}"
        footprint = choice.footprint
        if not footprint.integer_kernels:
            return f"{NO_EFFECT}{title} runs no integer kernel for it"
        spared = ", ".join(map(text.layer_name, choice.float_layers))
        return (
            f"{footprint.integer_kernels} of {footprint.kernels} kernels are integer; "
            f"{text.memory(footprint.file_bytes)} instead of {text.memory(choice.float_bytes)}; "
            + choice.scheme.described()
            + (f" (the best of {choice.tries})" if choice.tries else "")
            + (f"; left in float: {spared}" if spared else "")
        )

    def footprint(self) -> Footprint | None:
        """Of the largest model."""
        return next((export.footprint() for export in self._exports), None)

    def nodes(self, runs: int) -> list[Node]:
        return [node for export in self._exports for node in export.nodes(runs)]
