"""TorchScript, by scripting or by tracing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import Flat, WrongCall
from hotlap.engines.torch_files import to_torchscript
from hotlap.engines.trace_limits import trace_holds
from hotlap.errors import HotlapError, one_line
from hotlap.knobs.base import Code, Context
from hotlap.knobs.execution.converted import Converted
from hotlap.knobs.execution.forms import Form, converting
from hotlap.knobs.opportunities import Opportunity, eager_execution, gain_of, saved_by_graph
from hotlap.knobs.situation import Situation
from hotlap.pytorch.tensors import tensors_in
from hotlap.recipe import Value


class TorchScript(Converted):
    name = "torchscript"
    summary = "Run as TorchScript; frozen for inference"
    choices = ("off", "script", "trace")
    fixes_shapes = True
    slow_calls = 3  # the executor profiles the first calls, then optimises

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if situation.mode == "train":
            return [Opportunity({cls.name: "script"})]
        gain = gain_of(saved_by_graph(situation, calls=0.4, fusing=0.2, convolutions=0.0))
        eager = eager_execution(situation)
        return [Opportunity({cls.name: "trace"}, gain, eager), Opportunity({cls.name: "script"})]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        return 0.5 + 0.01 * situation.modules

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        example = ", example_inputs" if value == "trace" else ""
        converted = f"torch.jit.{value}(model{example})"
        if situation.mode == "infer":
            converted = f"torch.jit.freeze({converted})"
        return Code(model=(f"model = {converted}",))

    def convert(self, model: nn.Module, call: Call, output: Any, key: str) -> Form:
        # Cached casts of the weights would enter a trace as constants.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with converting(model):
                freeze = self.context.mode == "infer"
                scripted, signature = to_torchscript(model, call, self.value, freeze)
        except Exception as error:
            reason = error if isinstance(error, HotlapError) else one_line(error)
            raise HotlapError(f"torch.jit.{self.value} failed: {reason}") from None
        finally:
            torch.set_autocast_cache_enabled(caching)
        flat = signature and Flat(model, signature)
        form = _Traced(self.context, flat) if flat else _Scripted(self.context, None)
        form.scripted = scripted
        return form


class _Scripted(Form):
    """It is called as the model is."""

    def inputs(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        return list(tensors_in((args, kwargs)))

    def run(self, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        assert self.scripted is not None
        return self.scripted(*args, **kwargs)

    def described(self) -> str:
        return "scripted" + (" and frozen" if self.context.mode == "infer" else "")


class _Traced(Form):
    def __init__(self, context: Context, flat: Flat) -> None:
        super().__init__(context, flat)
        self._holds: dict[tuple[torch.Size, ...], bool] = {}

    def inputs(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        tensors = super().inputs(args, kwargs)
        if not self._holds:
            self._holds[tuple(tensor.shape for tensor in tensors)] = True
        return tensors

    def run_flat(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        assert self.scripted is not None and self.flat
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._holds:
            self.preparations += 1
            with converting(self.flat.model):
                copies = [tensor.detach().clone() for tensor in tensors]
                self._holds[shapes] = trace_holds(self.scripted, self.flat, copies)
        if not self._holds[shapes]:
            raise WrongCall(f"the trace is wrong for shapes {[list(shape) for shape in shapes]}")
        outputs: Sequence[torch.Tensor] = self.scripted(*tensors)
        return outputs

    def described(self) -> str:
        return "traced" + (" and frozen" if self.context.mode == "infer" else "")
