"""Linear layers that read their weights in fewer bits, for the few rows of a decoding step.

Many rows, as in a prompt, are bound by arithmetic and not by memory, and run the layer itself.
"""

import torch
from torch import nn
from torch.nn import functional as F

from hotlap.engines.own_code import runs_own_code
from hotlap.nn.matvec import MOST_ROWS, Matrix
from hotlap.pytorch.calls import Forward


def small_layers(model: nn.Module, kind: str) -> dict[nn.Module, Forward]:
    """The call for each layer that can have one."""
    found = ((layer, weight_of(layer)) for layer in model.modules())
    return {layer: _Small(layer, weight, kind) for layer, weight in found if weight is not None}


def weight_of(layer: nn.Module) -> torch.Tensor | None:
    """With a row for each output."""
    kind = type(layer)
    if "forward" in vars(layer) or runs_own_code(layer):
        return None
    if kind is nn.Linear:
        return layer.get_parameter("weight").detach()
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return layer.get_parameter("weight").detach().T if is_conv1d else None


class _Small:
    def __init__(self, layer: nn.Module, weight: torch.Tensor, kind: str) -> None:
        self._plain, self._bias = layer._call_impl, layer._parameters.get("bias")
        self._weight, self._kind = weight, kind
        self._multiply: Forward | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if not 0 < values.numel() <= MOST_ROWS * values.shape[-1]:
            return self._plain(values)
        if self._multiply is None:  # an encoder's layers seldom get here
            with torch.inference_mode(False):
                self._multiply = self._shrunk()
        return self._multiply(values).to(values.dtype)

    def _shrunk(self) -> Forward:
        weight, bias, scales = self._weight, self._bias, None
        if self._kind == "int8":
            scales = (weight.abs().amax(1).float() / 127).clamp(min=1e-30)
            small = (weight / scales[:, None]).round_().to(torch.int8)
        else:
            small = weight.to(torch.bfloat16)
        if not small.is_cpu:
            small_bias = None if bias is None else bias.detach().bfloat16()
            return lambda values: F.linear(values.bfloat16(), small, small_bias)
        matrix = Matrix(small, bias, scales)
        return lambda values: matrix(values.float())
