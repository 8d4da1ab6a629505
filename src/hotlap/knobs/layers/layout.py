"""The channels_last memory layout."""

import itertools
from typing import Any

import torch
from torch import nn

from hotlap.knobs.base import NO_EFFECT, Candidate, Code, Knob
from hotlap.knobs.optimizer.optimizer_state import keep_state_aligned
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.tensors import map_tensors
from hotlap.recipe import Value


class ChannelsLast(Knob):
    name = "channels_last"
    summary = "Keep images and convolution weights with channels innermost"
    order = 70
    tunes_kernels = True
    why_no_candidates = "the model has no 2-D convolution"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.optimizer == "LBFGS":
            return "LBFGS can't flatten channels_last gradients"
        return None

    @classmethod
    def candidates(cls, situation: Situation) -> list[Candidate]:
        return [Candidate("on", 1.25)] if situation.has_conv2d else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        convert = "model.to(memory_format=torch.channels_last)"
        if situation.mode == "train":
            convert += "  # before the optimizer has any state"
        inputs = "inputs = inputs.contiguous(memory_format=torch.channels_last)"
        return Code(model=(convert,), inputs=(inputs,))

    def on_process(self) -> None:
        self._converted = 0

    def on_model(self, model: nn.Module) -> None:
        # Not model.to(memory_format=...), which fails on the 5-D weights of Conv3d.
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.ndim == 4:
                self._converted += not tensor.is_contiguous(memory_format=torch.channels_last)
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
                tensor.grad = None

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        keep_state_aligned(optimizer)

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        def channels_last_forward(*args: Any, **kwargs: Any) -> Any:
            # Not those inside lists and dicts, which the model may fill in for its caller.
            args = tuple(map(_channels_last, args))
            kwargs = {name: _channels_last(value) for name, value in kwargs.items()}
            # Contiguous again, so that the caller's `.view` keeps working.
            return map_tensors(_channels_first, forward(*args, **kwargs))

        return channels_last_forward

    def read_back(self) -> str:
        if not self._converted:
            return f"{NO_EFFECT}no 4-D weight needed converting"
        return f"{self._converted} weights converted"


def _channels_last(value: Any) -> Any:
    is_images = isinstance(value, torch.Tensor) and value.ndim == 4
    return value.contiguous(memory_format=torch.channels_last) if is_images else value


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.ndim == 4 else tensor
