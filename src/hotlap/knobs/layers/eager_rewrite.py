"""What the knobs share that give eager PyTorch other kernels on the CPU."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from hotlap.knobs.base import NO_EFFECT, Code, Knob, Role
from hotlap.knobs.layers.eager_calls import is_eager, is_plain
from hotlap.knobs.layers.rewriting import Rewrites, Rewriting, may_rewrite, source_lines
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward, is_compiled_module
from hotlap.pytorch.tensors import tensors_in
from hotlap.recipe import Value

# Runs a function's body with the modes still on. Older versions of PyTorch lack it.
_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)


class EagerRewrite(Knob):
    role = Role.KERNELS
    order = 65  # outside the knobs that change which calls are made

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.device == "cpu" else f"{cls.name} is for the CPU"

    def rewrites(self) -> Rewrites:
        raise NotImplementedError

    def is_needed(self) -> bool:
        """Asked at each call of the model, since the mode costs time at every operator."""
        return True

    def on_process(self) -> None:
        self._why_left_alone = ""

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return self.rewriting(forward, model, self.rewrites())

    def rewriting(self, forward: Forward, model: nn.Module, rewrites: Rewrites) -> Forward:
        if self.context.backend or any(map(is_compiled_module, model.modules())):
            self._why_left_alone = "the model is compiled or converted, and has its own kernels"
            return forward
        mode = Rewriting(rewrites)
        if _REDISPATCH:
            mode.rewrites[F.multi_head_attention_forward] = partial(_look_into_attention, mode)
        attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
        fusable = [each for each in attentions if each.batch_first]

        def rewritten_forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            # Any mode turns that path off, and padded positions would get other values.
            if not all(each.training for each in fusable):
                self._why_left_alone = "nn.MultiheadAttention keeps its fused path for inference"
                return forward(*args, **kwargs)
            if not self.is_needed():
                return forward(*args, **kwargs)
            with mode:
                return forward(*args, **kwargs)

        return rewritten_forward

    def no_effect(self, reason: str) -> str:
        return NO_EFFECT + (self._why_left_alone or reason)


def _look_into_attention(mode: Rewriting, *args: Any, **kwargs: Any) -> Any:
    """It reaches a mode as one call, which hides its linear layers and its dropout."""
    if not (_REDISPATCH and is_eager() and all(map(is_plain, tensors_in([args, kwargs])))):
        return None
    with mode:
        return _REDISPATCH(F.multi_head_attention_forward, (), args, kwargs)


def with_rewrite(function: Any, rewrite: Any) -> Any:
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        found = rewrite(*args, **kwargs) if may_rewrite() else None
        return function(*args, **kwargs) if found is None else found

    return rewritten


def replacing_code(kernels: ModuleType, swaps: Mapping[str, str], *setup: str) -> Code:
    """The module as plain code, and lines that put its rewrites in the place of functions."""
    helpers: tuple[Callable[..., object], ...] = (may_rewrite, is_eager, is_plain, with_rewrite)
    source = inspect.getsource(kernels).split('"""', 2)[2].strip()
    own = [line for line in source.splitlines() if not line.startswith("from hotlap")]
    swapping = [f"{name} = with_rewrite({name}, {rewrite})" for name, rewrite in swaps.items()]
    return Code(process=(*own, *source_lines(*helpers), *setup, *swapping))
