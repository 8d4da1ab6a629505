"""A script's batch that waits to hear where it goes, so that a GPU gets bytes and does the rest."""

from collections.abc import Sequence
from typing import Any

import torch

from hotlap.data.fetching.drafts import CPU, Draft
from hotlap.data.fetching.pending import Pending, batch_of, without_values

_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested")
_QUESTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
}


class Unfinished(Pending):
    """It is on the CPU for all that the script can tell: any other use computes it there."""

    drafts: Sequence[Draft]

    @staticmethod
    def holding(drafts: Sequence[Draft]) -> "Unfinished":
        batch: Unfinished = without_values(Unfinished, drafts[0].plan, len(drafts))
        batch.drafts = drafts
        return batch

    def compute(self) -> torch.Tensor:
        return batch_of(self.drafts, CPU)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        batch, kwargs = args[0] if args else None, kwargs or {}
        if type(batch) is Unfinished and batch.computed is None:
            if func in _QUESTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if (device := _destination(func, args[1:], kwargs)) != CPU:
                return func(batch_of(batch.drafts, device), *args[1:], **kwargs)
        return super().__torch_function__(func, types, args, kwargs)


def _destination(func: Any, args: Any, kwargs: Any) -> torch.device:
    is_move = func is torch.Tensor.to or func is torch.Tensor.cuda
    # The call itself, on an empty tensor, reads its arguments in all their forms.
    return func(torch.empty(0, 0, 0, 0, device=CPU), *args, **kwargs).device if is_move else CPU
