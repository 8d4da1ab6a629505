"""Swapping a model's activations for another."""

from collections import Counter

import torch
from torch import nn

from hotlap.errors import Unavailable
from hotlap.knobs.base import Code, Knob, Role
from hotlap.knobs.layers.swapping import models, stand_ins
from hotlap.knobs.situation import Situation
from hotlap.nn import kernels
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk

_PLAIN_FASTSWISH = """\
def activation(x):  # hotlap.nn.fastswish is the same, in one kernel
    middle, tail = x.clamp(-4, 4), x.clamp(max=-2).reciprocal()
    below = torch.where(x < -3, -tail * tail, middle * (13 * middle + 42) / 81)
    return torch.where(x > 3, x, below).to(x.dtype)"""

_PLAIN_SWAP = """\
class Swap(torch.overrides.TorchFunctionMode):  # faster: edit the model to call `activation`
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {{}}
        if name.rstrip("_") not in {names}:
            return function(*args, **kwargs)
        if name.endswith("_") or kwargs.get("inplace"):
            return args[0].copy_(activation(args[0].clone()))
        return activation(args[0])
def swapped_forward(*args, _forward=model.forward, **kwargs):
    with Swap():
        return _forward(*args, **kwargs)
model.forward = swapped_forward"""


class Activation(Knob):
    name = "activation"
    summary = "Swap every activation for this one; the model then needs training again"
    choices = ("off", *stand_ins.CHOICES)
    order = 40
    turns_off = True  # "off" undoes the swap of an earlier recipe
    role = Role.MODEL
    why_no_opportunity = "a swapped model needs training again: compare it with --epochs"

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "exact" if cls.is_off(value) else "model-changing"

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        if cls.is_off(value):
            return Code()
        define = f"activation = torch.nn.functional.{value}"
        if value in stand_ins.FASTSWISH_FORMS:
            define = _PLAIN_FASTSWISH
        swap = _PLAIN_SWAP.format(names=stand_ins.FUNCTION_NAMES)
        return Code(model=(*define.splitlines(), *swap.splitlines()))

    def on_process(self) -> None:
        self._swapped: Counter[str] = Counter()
        self._refusal = "the script never calls a model"

    def on_model(self, model: nn.Module) -> None:
        if self.is_off(self.value):
            models.restore(model)
            return
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            self._refusal = "activations can't be swapped inside TorchScript modules"
        else:
            self._swapped |= models.swap(model, self.value)
            self._refusal = (
                f"{type(model).__name__} has no activation to swap: no ReLU, GELU, SiLU or the "
                "like, as a module or as a call in forward. Sigmoid, Tanh and PReLU are left alone"
            )
        if not (self._swapped or self.context.is_script):  # whose next model may have some
            raise Unavailable(self._refusal)

    def read_back(self) -> str:
        if self.is_off(self.value):
            return "the model's own activations"
        if not self._swapped:
            raise Unavailable(self._refusal)
        kinds = ", ".join(f"{kind}: {count}" for kind, count in self._swapped.items())
        described = f"{self._swapped.total()} swapped ({kinds})"
        if self.value == "fastswish" and not kernels.has_kernel(self.context.device):
            described += "; no kernel could be built, so standard operators ran"
        return described
