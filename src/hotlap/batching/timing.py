"""What batching would gain, measured on copies of one of the job's calls."""

from contextlib import suppress
from functools import partial

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import outline
from hotlap.machine import devices
from hotlap.machine.peaks import fastest
from hotlap.pytorch.calls import rehearsing
from hotlap.pytorch.tensors import map_tensors, tensors_in

_MOST_SAMPLES, _FEWEST_SAMPLES = 32, 4
_SECONDS_FOR_A_BATCH, _SECONDS_TO_MEASURE = 0.5, 0.1


def gain_of_batching(model: nn.Module, call: Call) -> tuple[int, float] | None:
    """A batch size, and how many times as fast the model is for each sample at that size."""
    device = devices.device_of(model)

    def run(size: int) -> bool:
        args, kwargs = map_tensors(lambda t: torch.cat([t] * size) if t.ndim else t, call)
        return any(t.shape[:1] == (size,) for t in tensors_in(model(*args, **kwargs)))

    # Not every model takes a batch, and an argument such as a cache can't be used twice.
    with suppress(Exception), torch.no_grad(), rehearsing(model):
        outline(call)
        if {t.shape[0] for t in tensors_in(call) if t.ndim} == {1}:
            alone = fastest(partial(run, 1), device, _SECONDS_TO_MEASURE)
            size = min(_MOST_SAMPLES, int(_SECONDS_FOR_A_BATCH / alone))
            if size >= _FEWEST_SAMPLES and run(size):
                return size, size * alone / fastest(partial(run, size), device, _SECONDS_TO_MEASURE)
    return None
