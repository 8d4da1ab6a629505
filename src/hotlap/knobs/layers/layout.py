"""The channels_last memory layout, for feature maps.

The weights keep theirs. A job may hold views of them, of their gradients and of the optimizer's
state, or take such views at any time, and no other layout gives `weight.view(-1)`.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotlap.knobs.base import NO_EFFECT, Code, Knob, Role
from hotlap.knobs.layers.gradient_layout import contiguous_gradient, keep_gradients_contiguous
from hotlap.knobs.layers.rewriting import may_rewrite
from hotlap.knobs.opportunities import Bottleneck, Opportunity, convolution_share, relieving
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward, is_compiled_module
from hotlap.pytorch.tensors import map_tensors
from hotlap.recipe import Value

_CONVOLUTIONS = (torch.conv2d, torch.conv_transpose2d)
_PLAIN_HOOK = """\
def to_channels_last(module, args, kwargs):
    def converted(x):
        is_images = torch.is_tensor(x) and x.ndim == 4
        return x.to(memory_format=torch.channels_last) if is_images else x
    return tuple(map(converted, args)), {key: converted(x) for key, x in kwargs.items()}
model.register_forward_pre_hook(to_channels_last, with_kwargs=True)"""


class ChannelsLast(Knob):
    name = "channels_last"
    summary = "Keep images and feature maps with channels innermost"
    order = 70
    role = Role.KERNELS
    why_no_opportunity = "the model has no 2-D convolution"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        share = convolution_share(situation)
        found = Bottleneck(
            "channels-first",
            "Convolutions rearrange their images at every call. Keep the channels innermost.",
            f"convolutions take {share:.0%} of the step",
            share,
        )
        return [relieving({cls.name: "on"}, found, 0.25)] if situation.has_conv2d else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        if situation.is_script:
            return Code(model=tuple(_PLAIN_HOOK.splitlines()))
        convert = "inputs = inputs.to(memory_format=torch.channels_last)"
        return Code(inputs=(f"{convert}  # or the first feature map, if these aren't images",))

    def on_process(self) -> None:
        self._has_weights = self._has_converted = False

    def on_model(self, model: nn.Module) -> None:
        weights = [each for each in (*model.parameters(), *model.buffers()) if each.ndim == 4]
        is_converted = any(each.stride(1) == 1 and not each.is_contiguous() for each in weights)
        self._has_weights |= bool(weights) and not is_converted
        if self.context.mode == "train":
            keep_gradients_contiguous(model.parameters(), frozen_too=True)

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        # A convolution passes its input's layout on, so converting the images is usually enough.
        # The first call shows whether it is; the mode costs time at every operator.
        is_eager = not (self.context.backend or any(map(is_compiled_module, model.modules())))
        mode = _ConvertingFeatureMaps() if is_eager else None

        def channels_last_forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal mode
            if torch.compiler.is_compiling() or not may_rewrite():
                return forward(*args, **kwargs)
            # Not those inside lists and dicts, which the model may fill in for its caller.
            copies = _Copies()
            args = tuple(map(copies.of, args))
            kwargs = {name: copies.of(value) for name, value in kwargs.items()}
            with mode or nullcontext():
                output = forward(*args, **kwargs)
            copies.pass_writes_back()
            mode = mode if mode and mode.was_needed else None
            self._has_converted |= bool(copies.made or mode)
            # Contiguous again, so that the caller's `.view` keeps working.
            return map_tensors(_channels_first, output)

        return channels_last_forward

    def read_back(self) -> str:
        if not self._has_weights:
            return f"{NO_EFFECT}the model has no 2-D convolution, or is in channels_last already"
        if not self._has_converted:
            return f"{NO_EFFECT}no image or feature map needed converting"
        return "feature maps converted"


class _Copies:
    """The images of one call, in channels_last."""

    def __init__(self) -> None:
        # By the original's id: the original, its copy, and the version that this began with.
        self.made: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}

    def of(self, value: Any) -> Any:
        if not _is_images(value):
            return value
        if id(value) not in self.made:
            has_gradients = torch.is_grad_enabled()
            # A tensor made in inference mode has no version.
            with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
                copy = _channels_last(value)
            if copy is value:
                return value
            self.made[id(value)] = value, copy, copy._version
        return self.made[id(value)][1]

    def pass_writes_back(self) -> None:
        for original, copy, version in self.made.values():
            if copy._version != version:
                original.copy_(copy)


class _ConvertingFeatureMaps(TorchFunctionMode):
    """For those that the model makes from vectors, or finds in a list or a dict."""

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func in _CONVOLUTIONS and args and _is_images(args[0]) and may_rewrite()):
            return func(*args, **(kwargs or {}))
        maps = _channels_last(args[0])
        output = func(maps, *args[1:], **(kwargs or {}))
        self.was_needed |= maps is not args[0] and not output.is_contiguous()
        return output


def _is_images(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.ndim == 4


def _channels_last(images: torch.Tensor) -> torch.Tensor:
    # Not `contiguous`, which leaves images of one channel as they are.
    converted = images.to(memory_format=torch.channels_last)
    if converted is not images and converted.requires_grad:
        converted.register_hook(contiguous_gradient)
    return converted


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if _is_images(tensor) and tensor.stride(1) == 1 else tensor
