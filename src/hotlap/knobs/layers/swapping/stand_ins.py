"""What counts as an activation, and what takes its place."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hotlap.nn import FastSwish, fastswish

FASTSWISH_FORMS = {
    "fastswish": "fused",
    "fastswish-autograd": "autograd",
    "fastswish-custom": "custom",
}
CHOICES = ("gelu", "relu", "hardswish", "silu", *FASTSWISH_FORMS)
# Not relu6, which as a call is usually half of a hard sigmoid.
FUNCTION_NAMES = ("relu", "gelu", "silu", "hardswish", "mish", "leaky_relu", "elu", "celu", "selu")

# By name, to cover torch, timm, transformers and the copies in people's own code.
_CLASS_NAME = re.compile(
    r"(leaky|r)?relu(6|squared)?|[cs]?elu|silu|(h|hard|fast)?(swish|mish)(me)?"
    r"|(new|fast|quick|clipped|accurate|pytorch)?gelu(tanh)?"
)

Function = Callable[..., Any]


class InplaceGELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(input)


def is_activation(module: nn.Module) -> bool:
    """One with weights, such as PReLU, is not: the state_dict must keep its keys."""
    names = (re.sub("_|activation|inplace", "", c.__name__.lower()) for c in type(module).__mro__)
    return any(map(_CLASS_NAME.fullmatch, names)) and not module.state_dict()


def is_gate(name: str) -> bool:
    """Hard sigmoids are often built from a ReLU, which must stay."""
    return "sigmoid" in name.lower()


def module_for(choice: str, inplace: bool) -> nn.Module:
    if choice in FASTSWISH_FORMS:
        return FastSwish(inplace, FASTSWISH_FORMS[choice])
    if choice == "gelu":
        return InplaceGELU() if inplace else nn.GELU()
    return {"relu": nn.ReLU, "hardswish": nn.Hardswish, "silu": nn.SiLU}[choice](inplace)


def is_activation_function(thing: object) -> bool:
    return any(thing is known for known in FUNCTIONS["relu"])


def _gelu(input: Tensor, inplace: bool) -> Tensor:
    return torch.ops.aten.gelu_(input) if inplace else F.gelu(input)


# One function for each form, since TorchScript can't close over a string.
def _fused(input: Tensor, inplace: bool) -> Tensor:
    return fastswish(input, inplace, "fused")


def _autograd(input: Tensor, inplace: bool) -> Tensor:
    return fastswish(input, inplace, "autograd")


def _custom(input: Tensor, inplace: bool) -> Tensor:
    return fastswish(input, inplace, "custom")


def _functions_for(choice: str) -> dict[Function, Function]:
    """Each stand-in takes the arguments of its original, spelled out for TorchScript."""
    own = {"gelu": _gelu, "fused": _fused, "autograd": _autograd, "custom": _custom}
    new = own.get(FASTSWISH_FORMS.get(choice, choice)) or getattr(F, choice)

    def usual(input: Tensor, inplace: bool = False) -> Tensor:
        return new(input, inplace)

    def gelu(input: Tensor, approximate: str = "none") -> Tensor:
        return new(input, False)

    def leaky(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
        return new(input, inplace)

    def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
        return new(input, inplace)

    def overwriting(input: Tensor, alpha: float = 1.0, negative_slope: float = 0.01) -> Tensor:
        return new(input, True)

    def swish(x: Tensor, inplace: bool = False, form: str = "fused") -> Tensor:
        return new(x, inplace)

    originals: dict[Function, list[Function]] = {
        usual: [F.relu, F.silu, F.hardswish, F.mish, F.selu, torch.relu, torch.selu, Tensor.relu],
        gelu: [F.gelu],
        leaky: [F.leaky_relu],
        elu: [F.elu, F.celu, torch.celu],
        overwriting: [F.relu_, F.leaky_relu_, F.elu_, F.celu_, F.selu_, Tensor.relu_],
        swish: [fastswish],
    }
    for function in originals:  # pickle finds a function by its name
        name = f"{function.__name__}_as_{choice.replace('-', '_')}"
        function.__name__ = function.__qualname__ = name
        globals()[name] = function
    return {old: function for function, olds in originals.items() for old in olds}


FUNCTIONS = {choice: _functions_for(choice) for choice in CHOICES}
