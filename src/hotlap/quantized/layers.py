"""Which of a model's products run in int8, and keeping their weights up to date.

hotlap holds a copy-on-write alias of each weight. Whatever writes to the weight therefore moves it
to another address, so an address always stands for the values that were rounded. Views of a weight,
and the aliases that deferred operators hold, are known by the same address.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.weight_watch import copy_on_write
from hotlap.quantized.products import LONGEST_SUM, RoundedWeight

# A narrower layer, such as a classifier's last, takes no time and decides the most.
NARROWEST = 32

_address = torch._C._data_address  # type: ignore[attr-defined]


@dataclass
class Tally:
    """Multiply-adds in linear layers."""

    in_int8: int = 0
    in_float: int = 0
    # Why some stayed in float.
    obstacle: str = ""


@dataclass
class _Held:
    alias: torch.Tensor
    # By the geometry of each view that was multiplied.
    rounded: dict[object, RoundedWeight] = field(default_factory=dict)


class Int8Layers:
    """Its `linear` and `addmm` return None where the product stays in float."""

    def __init__(self, model: nn.Module, tally: Tally) -> None:
        self._model, self._tally = model, tally
        self._held: dict[int, _Held] = {}
        self._exposed: set[int] = set()

    def refresh(self) -> None:
        """Before each call of the model: hold new weights, and let go of those that changed."""
        held = {}
        for weight in self._model.parameters():
            if weight.ndim != 2 or not _is_float32(weight) or min(weight.shape) < NARROWEST:
                continue
            if found := self._held.get(_address(weight)) or self._hold(weight):
                held[_address(weight)] = found
        self._held = held

    def addmm(self, *args: Any, **options: Any) -> Any:
        if options or len(args) != 3 or not all(map(_is_float32, args)):
            return None
        bias, x, weight = args
        return self.linear(x, weight.t(), bias) if x.ndim == weight.ndim == 2 else None

    def linear(self, input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
        tensors = (input, weight) if bias is None else (input, weight, bias)
        if options or not (all(map(_is_float32, tensors)) and _fit(input, weight, bias)):
            return None
        work, held = input.numel() * len(weight), self._held.get(_address(weight))
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            obstacle = "gradients are enabled (call the model under torch.no_grad())"
        elif torch.is_autocast_enabled("cpu"):
            obstacle = "the model is called under autocast"
        elif min(weight.shape) < NARROWEST or weight.shape[1] > LONGEST_SUM:
            obstacle = ""
        elif held is None:
            obstacle = "a weight is computed, or shares its memory with NumPy or a process"
        else:
            view = weight.storage_offset(), weight.shape, weight.stride()
            if view not in held.rounded:
                held.rounded[view] = RoundedWeight(weight)
            self._tally.in_int8 += work
            return held.rounded[view].linear(input, bias)
        self._tally.in_float += work
        self._tally.obstacle = self._tally.obstacle or obstacle
        return None

    def _hold(self, weight: torch.Tensor) -> _Held | None:
        if _address(weight) in self._exposed:
            return None
        with torch.no_grad():
            alias = copy_on_write(weight)
        if _address(alias) == _address(weight):
            return _Held(alias)
        self._exposed.add(_address(weight))
        return None


def _is_float32(tensor: Any) -> bool:
    return has_plain_memory(tensor) and tensor.is_cpu and tensor.dtype == torch.float32


def _fit(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    fits = weight.ndim == 2 and input.shape[-1:] == weight.shape[1:] and input.numel() > 0
    return fits and (bias is None or bias.shape == weight.shape[:1])
