"""Linear layers that read their weights in fewer bits, for the few rows of a decoding step.

Many rows, as in a prompt, are bound by arithmetic and not by memory, and run the layer itself.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from hotlap.pytorch.calls import Forward, get_call

_MOST_ROWS = 8
# The int8 kernel reads this many values at a time, past the end of a shorter row.
_INT8_BLOCK = 16


def small_layers(model: nn.Module, kind: str) -> dict[nn.Module, Forward]:
    """The call for each layer that can have one."""
    found = ((layer, weight_of(layer)) for layer in model.modules())
    return {
        layer: _Small(layer, weight, _in_int8 if kind == "int8" else _in_bf16)
        for layer, weight in found
        if weight is not None and weight.shape[1] % _INT8_BLOCK == 0
    }


def weight_of(layer: nn.Module) -> torch.Tensor | None:
    """With a row for each output."""
    kind = type(layer)
    if "forward" in vars(layer):
        return None
    if kind is nn.Linear:
        return layer.get_parameter("weight").detach()
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return layer.get_parameter("weight").detach().T if is_conv1d else None


class _Small:
    def __init__(
        self, layer: nn.Module, weight: torch.Tensor, shrink: Callable[[torch.Tensor], Forward]
    ) -> None:
        self._plain, self._bias = get_call(layer), layer._parameters.get("bias")
        self._weight, self._shrink = weight, shrink
        self._multiply: Forward | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        rows = values.reshape(-1, values.shape[-1])
        if len(rows) > _MOST_ROWS:
            return self._plain(values)
        if self._multiply is None:  # an encoder's layers never get here
            with torch.inference_mode(False):
                self._multiply = self._shrink(self._weight)
        output = self._multiply(rows.bfloat16().contiguous()).to(values.dtype)
        return (output if self._bias is None else output + self._bias).view(*values.shape[:-1], -1)


def _in_bf16(weight: torch.Tensor) -> Forward:
    small = weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
    return lambda rows: F.linear(rows, small)


def _in_int8(weight: torch.Tensor) -> Forward:
    scales = (weight.abs().amax(1).float() / 127).clamp(min=1e-20).bfloat16()
    small = (weight / scales.float()[:, None]).round_().clamp_(-127, 127)
    small = small.to(torch.int8, memory_format=torch.contiguous_format)
    return lambda rows: torch._weight_int8pack_mm(rows, small, scales)
