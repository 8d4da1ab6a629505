"""Rounding as int8 will, while training in float.

Each convolution and linear layer gets its input rounded to 256 levels over a range that follows
the data, and its weight rounded for each output channel. Folding batch norm into a convolution
only scales each channel, so the weights keep these levels in the exported file.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_MOMENTUM = 0.02
_TINY = 1e-8


class FakeQuantization:
    def __init__(self, model: nn.Module, seven_bit_weights: bool) -> None:
        self._top = 64 if seven_bit_weights else 127  # as ONNX Runtime's quantizer has them
        self.layers: dict[str, Any] = {
            path: module
            for path, module in model.named_modules()
            if any(type(module).forward is kind.forward for kind in _LAYERS)
        }
        # The lowest and highest input of each layer, as a moving average.
        self.ranges: dict[str, torch.Tensor] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, layer in self.layers.items():
                # In `forward`'s place, so that the layer's hooks still run.
                vars(layer)["forward"] = partial(self._forward, path, layer)
                stack.callback(vars(layer).pop, "forward")
            yield

    def _forward(self, path: str, layer: Any, input: torch.Tensor) -> torch.Tensor:
        if layer.training:
            seen = torch.stack(
                [input.detach().min().clamp(max=0), input.detach().max().clamp(min=0)]
            )
            before = self.ranges.get(path, seen).to(seen.device, torch.float32)
            self.ranges[path] = before.lerp(seen.float(), _MOMENTUM)
        if path in self.ranges:
            low, high = self.ranges[path].to(input.device)
            scale = ((high - low) / 255).clamp(min=_TINY)
            zero = (-low / scale).round().int()
            input = torch.fake_quantize_per_tensor_affine(input.float(), scale, zero, 0, 255).to(
                input
            )
        scales = (layer.weight.detach().flatten(1).abs().amax(1) / self._top).clamp(min=_TINY)
        zeros = torch.zeros_like(scales, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(
            layer.weight, scales.float(), zeros, 0, -self._top, self._top
        )
        if isinstance(layer, nn.Linear):
            return F.linear(input, weight, layer.bias)
        output: torch.Tensor = layer._conv_forward(input, weight, layer.bias)
        return output
