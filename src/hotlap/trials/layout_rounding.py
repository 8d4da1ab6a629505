"""How much PyTorch's own norms round in channels_last, which the baseline's rounding doesn't show.

On the CPU, batch norm and group norm add up a channels_last map one value after another, in single
precision. Their error grows with the batch, and can be hundreds of times that of the usual layout.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.recipe import Value
from hotlap.runners.runner import Runner
from hotlap.trials.observation import Named, observe, set_weights, twin_of
from hotlap.trials.reference import Rounding
from hotlap.trials.sketches import Keep


def layout_rounding(
    runner: Runner,
    weights: Named,
    batch: Any,
    seed: int,
    recipe: Mapping[str, Value],
    keep: Keep,
) -> Rounding:
    """How far a step of the plain model moves when nothing but its norms' layout changes."""
    none = Rounding(0.0, {})
    if not any(map(_adds_up_maps, runner.model.modules())):
        return none
    try:
        twin = twin_of(runner, runner.context.scratch)
        set_weights(twin.model, weights)
        with _NormsIn(torch.channels_last):
            innermost = observe(twin, batch, seed, keep=keep)
        set_weights(twin.model, weights)
        with _NormsIn(torch.contiguous_format) as norms:
            usual = observe(twin, batch, seed, keep=keep)
    except Exception:  # not every model can be copied
        return none
    found = Rounding.between(innermost, usual)
    has_layout = norms.met_channels_last or recipe.get("channels_last") == "on"
    return found if has_layout and math.isfinite(found.outputs) else none


def _adds_up_maps(module: nn.Module) -> bool:
    if isinstance(module, nn.BatchNorm2d):
        return module.training or module.running_mean is None
    return isinstance(module, nn.GroupNorm)


class _NormsIn(TorchFunctionMode):
    """Only the norms compute in this layout."""

    def __init__(self, layout: torch.memory_format) -> None:
        self._layout, self.met_channels_last = layout, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (F.batch_norm, F.group_norm) or args[0].ndim != 4:
            return func(*args, **kwargs)
        is_usual = args[0].is_contiguous()
        self.met_channels_last |= not is_usual
        output = func(args[0].contiguous(memory_format=self._layout), *args[1:], **kwargs)
        own = torch.contiguous_format if is_usual else torch.channels_last
        return output.contiguous(memory_format=own)
