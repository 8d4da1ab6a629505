"""Measuring what `generate` gains from several prompts at once, on copies of one of the job's."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.generation.caches import cache_in
from hotlap.generation.facts import prompt_of
from hotlap.generation.hooks import Generation
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import autocast_dtype
from hotlap.pytorch.tensors import map_tensors
from hotlap.results.profile import Batching

_SIZES = (8, 4, 2)
_FEWEST_TOKENS, _MOST_TOKENS = 4, 16
_SECONDS_ALONE, _SECONDS = 0.7, 5.0
# These have effects or state of their own, or would change the length.
_LEFT_OUT = {"streamer", "stopping_criteria", "logits_processor", "max_length", "min_length"}


@dataclass(frozen=True)
class Sample:
    generation: Generation
    autocast: torch.dtype | None


def sample_of(generation: Generation) -> Sample | None:
    """Before it runs. None unless it has one prompt, and can be made again."""
    prompt = prompt_of(generation)
    if prompt is None or prompt.shape[:1] != (1,) or cache_in(generation.kwargs) is not None:
        return None
    kept = {name: each for name, each in generation.kwargs.items() if name not in _LEFT_OUT}
    kind = prompt.device.type
    autocast = autocast_dtype(kind)
    return Sample(Generation(generation.model, generation.args, kept), autocast)


def measure_batching(sample: Sample, rounds: int, seconds: float) -> Batching | None:
    """For a job whose step has so many rounds, and takes so long.

    None if it would take more than a few seconds, or the model takes no batch.
    """
    fitting = max(_FEWEST_TOKENS, int(_SECONDS_ALONE * rounds / seconds))
    tokens = max(1, min(_MOST_TOKENS, rounds, fitting))
    try:
        first, alone = _seconds(sample, 1, 1), _seconds(sample, 1, tokens)
        # A prefill grows with the batch, and the later tokens much less.
        size = next((n for n in _SIZES if n * first + 2 * alone < _SECONDS), None)
        if size is None:
            return None
        together = _seconds(sample, size, tokens)
        if together + alone < _SECONDS / 2:  # the first run at a new size is the slowest
            together = min(together, _seconds(sample, size, tokens))
            alone = min(alone, _seconds(sample, 1, tokens))
    except Exception:  # assisted decoding, say, takes one prompt only
        return None
    return Batching(prompts=size, new_tokens=tokens, speedup=size * alone / together)


def _seconds(sample: Sample, size: int, tokens: int) -> float:
    def copies(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor] * size) if tensor.ndim > 1 and len(tensor) == 1 else tensor

    model: Any = sample.generation.model
    args, kwargs = map_tensors(copies, (sample.generation.args, sample.generation.kwargs))
    device, dtype = devices.device_of(model), sample.autocast
    with seeded(0), torch.no_grad(), torch.autocast(device.type, dtype) if dtype else nullcontext():
        start = time.perf_counter()
        model.generate(*args, **kwargs | {"min_new_tokens": tokens, "max_new_tokens": tokens})
        devices.synchronize(device)
        return time.perf_counter() - start
