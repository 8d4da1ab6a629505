"""What the knobs share that skip work: they must see each of PyTorch's eager calls."""

from typing import Any

import torch
from torch import nn

from hotlap.knobs.base import Knob
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward, is_compiled_module
from hotlap.recipe import Value

NEEDS_EAGER = "it is for eager PyTorch, and the model is compiled or captured"


class EagerOnly(Knob):
    modes = ("train",)

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.compile_mode != "off" or "compile" in situation.scripts_own:
            return f"{cls.name} is for eager PyTorch, and can't go with compile"
        return None

    @property
    def is_captured(self) -> bool:
        """A CUDA graph replays a step without any of its Python, and so without any guard."""
        return self.context.recipe.get("cuda_graph") == "on"

    def runs_eagerly(self, model: nn.Module) -> bool:
        is_converted = any(
            is_compiled_module(part) or isinstance(part, torch.jit.ScriptModule)
            for part in model.modules()
        )
        return not (self.context.backend or self.is_captured or is_converted)

    def give_way(self, message: str) -> None:
        self.say(message, kind=message.partition(":")[0])


def unless_compiling(skipping: Forward, plain: Forward) -> Forward:
    """For a script that compiles a function around its model."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (plain if torch.compiler.is_compiling() else skipping)(*args, **kwargs)

    return forward
