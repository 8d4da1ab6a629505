"""TorchScript, by scripting or by tracing."""

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import Flat, Signature, WrongCall
from hotlap.engines.torch_files import to_torchscript
from hotlap.engines.trace_limits import trace_holds
from hotlap.errors import HotlapError, one_line
from hotlap.knobs.base import Candidate, Code
from hotlap.knobs.execution.converted import Converted
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward, rehearsing
from hotlap.recipe import Value


class TorchScript(Converted):
    name = "torchscript"
    summary = "Run as TorchScript; frozen for inference"
    choices = ("off", "script", "trace")
    fixes_shapes = True
    slow_calls = 3  # the executor profiles the first calls, then optimises

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        if situation.mode == "train":
            return [Candidate("script", 1.01)]
        return [Candidate("trace", 1.4), Candidate("script", 1.3)]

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

    def convert(self, model: nn.Module, call: Call) -> tuple[Forward, Signature | None]:
        # Cached casts of the weights would enter a trace as constants.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return to_torchscript(model, call, self.value, freeze=self.context.mode == "infer")
        except Exception as error:
            raise HotlapError(f"torch.jit.{self.value} failed: {one_line(error)}") from None
        finally:
            torch.set_autocast_cache_enabled(caching)

    def on_process(self) -> None:
        self._holds: dict[tuple[torch.Size, ...], bool] = {}

    def admit(self, model: nn.Module, tensors: list[torch.Tensor]) -> None:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._holds:
            assert self.converted and self.signature
            with rehearsing(model):
                copies = [tensor.detach().clone() for tensor in tensors]
                flat = Flat(model, self.signature)
                self._holds[shapes] = not self._holds or trace_holds(self.converted, flat, copies)
        if not self._holds[shapes]:
            raise WrongCall(f"the trace is wrong for shapes {[list(shape) for shape in shapes]}")

    def compilations(self) -> int:
        return len(self._holds)

    def described(self) -> str:
        made = "scripted" if self.value == "script" else "traced"
        return made + (" and frozen" if self.context.mode == "infer" else "")
