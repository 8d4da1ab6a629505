"""How much PyTorch's own norms round in channels_last, which the baseline's rounding doesn't show.

On the CPU, batch norm and group norm add up a channels_last map one value after another, in single
precision. Their error grows with the batch, and can be hundreds of times that of the usual layout.
"""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.pytorch.closeness import distance, output_error
from hotlap.runners.runner import Runner
from hotlap.trials.observation import Named, observe, set_weights, twin_of
from hotlap.trials.reference import Rounding


def layout_rounding(runner: Runner, weights: Named, batch: Any, seed: int) -> Rounding:
    """How far a step of the plain model moves when nothing but its norms' layout changes."""
    none = Rounding(0.0, {})
    if not any(map(_adds_up_maps, runner.model.modules())):
        return none
    try:
        twin = twin_of(runner, runner.context.scratch)
        set_weights(twin.model, weights)
        as_it_is = observe(twin, batch, seed)
        set_weights(twin.model, weights)
        with _NormsInUsualLayout() as norms:
            usual = observe(twin, batch, seed)
    except Exception:  # not every model can be copied
        return none
    error = output_error(as_it_is.outputs, usual.outputs)
    if not (norms.met_channels_last and math.isfinite(error)):
        return none
    shared = as_it_is.gradients.keys() & usual.gradients.keys()
    gaps = {name: distance(as_it_is.gradients[name], usual.gradients[name]) for name in shared}
    return Rounding(error, {name: gap for name, gap in gaps.items() if math.isfinite(gap)})


def _adds_up_maps(module: nn.Module) -> bool:
    if isinstance(module, nn.BatchNorm2d):
        return module.training or module.running_mean is None
    return isinstance(module, nn.GroupNorm)


class _NormsInUsualLayout(TorchFunctionMode):
    met_channels_last = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (F.batch_norm, F.group_norm) or args[0].ndim != 4 or args[0].is_contiguous():
            return func(*args, **kwargs)
        self.met_channels_last = True
        output = func(args[0].contiguous(), *args[1:], **kwargs)
        return output.contiguous(memory_format=torch.channels_last)
