"""The best few continuations of all the beams, without ranking the whole vocabulary for each."""

from typing import Any

import torch

_BLOCK = 128
# Below this many blocks for each value that is wanted, torch.topk is as fast.
_LEAST_BLOCKS = 8


class Scores(torch.Tensor):
    """What is computed from them is of this kind too, up to `torch.topk`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.topk:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with torch._C.DisableTorchFunctionSubclass():
            is_usual = len(args) == 1 and args[0].ndim == 2 and list(kwargs or ()) == ["k"]
            return (best_of if is_usual else func)(*args, **kwargs or {})


def as_scores(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return scores.as_subclass(Scores)


def best_of(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As torch.topk. The best values of a row are in the blocks that have the best maxima."""
    rows, length = scores.shape
    whole = length - length % _BLOCK
    if not scores.is_cpu or whole < _BLOCK * _LEAST_BLOCKS * (k + 1):
        return torch.topk(scores, k)
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(k + 1).indices
    within = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    places = torch.cat([within, torch.arange(whole, length).expand(rows, -1)], 1)
    values, found = scores.gather(1, places).topk(k + 1)
    if not (values[:, :-1] > values[:, 1:]).all():  # torch.topk has its own way with ties
        return torch.topk(scores, k)
    return values[:, :k], places.gather(1, found[:, :k])
