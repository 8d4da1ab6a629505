"""For a model that gets one sample at a time: how much faster it is on a batch."""

from typing import Any

from torch import nn

from hotlap.batching.timing import gain_of_batching
from hotlap.data.batches import Call
from hotlap.pytorch.calls import Forward, calling, get_call
from hotlap.pytorch.tensors import map_tensors
from hotlap.runners.stepper import Stepper


def time_batching(runner: Stepper) -> tuple[int, float] | None:
    """None unless the step is one call of one model."""
    model: nn.Module = runner.model
    forward: Forward = get_call(model)
    calls: list[Call] = []

    def noting(*args: Any, **kwargs: Any) -> Any:
        calls.append(map_tensors(lambda tensor: tensor.detach().clone(), Call(args, kwargs)))
        return forward(*args, **kwargs)

    with calling(model, noting):
        runner.advance(1)
    return gain_of_batching(model, calls[0]) if len(calls) == 1 else None
