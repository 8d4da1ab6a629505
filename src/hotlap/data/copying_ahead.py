"""Copying batches to the GPU before they are asked for, on a stream of their own.

The loop still gets tensors on the CPU. Each one's `.to(gpu)` hands over the copy that is already
there, provided that nothing else has touched the tensor first.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from hotlap.pytorch.tensors import map_tensors

# Of the GPU's memory, what the batches that workers have loaded ahead may take.
_MOST_MEMORY_SHARE = 0.03
_TENSOR: Any = torch.Tensor
_MOVES = (_TENSOR.to, _TENSOR.cuda)
_QUESTIONS = (
    *(getattr(_TENSOR, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
    *(getattr(_TENSOR, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
)


class Collating:
    """A collate function whose batches are copied when the loader pins them."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> "_Unpinned":
        return _Unpinned(self._collate(samples))


class _Unpinned:
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        """With workers the loader calls this in a thread of its own, as each batch arrives."""
        if hasattr(self._batch, "pin_memory") and not isinstance(self._batch, torch.Tensor):
            return pin_memory(self._batch)
        return map_tensors(_pinned_and_copied, self._batch)


class Copy:
    """A tensor on its way to the GPU."""

    waiting_bytes = used = 0

    def __init__(self, pinned: torch.Tensor) -> None:
        stream = _copy_stream(torch.cuda.current_device())
        with torch.cuda.stream(stream):
            self._tensor = pinned.to(stream.device, non_blocking=True)
        self._arrived = stream.record_event()
        self.device = self._tensor.device
        Copy.waiting_bytes += pinned.nbytes
        weakref.finalize(self, Copy._forget, pinned.nbytes)

    def take(self) -> torch.Tensor:
        self.wait()
        self._tensor.record_stream(torch.cuda.current_stream(self.device))
        Copy.used += 1
        return self._tensor

    def wait(self) -> None:
        """For the copy alone, not for the compute that is queued. The source is then free."""
        self._arrived.synchronize()

    @staticmethod
    def _forget(size: int) -> None:
        Copy.waiting_bytes -= size


class Copied(torch.Tensor):
    """A CPU tensor that has a copy on the GPU. At its first use it becomes a plain tensor."""

    _copy: Copy
    _copied_version: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _QUESTIONS:
            copy = args[0]._unchanged_copy() if func in _MOVES and type(args[0]) is cls else None
            torch.utils._pytree.tree_map_only(cls, _made_plain, (args, kwargs))
            if copy and _destination(func, args, kwargs) == copy.device:
                args = (copy.take(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def _unchanged_copy(self) -> Copy | None:
        """A few ways to get a view, such as `as_subclass`, pass `__torch_function__` by."""
        with torch._C.DisableTorchFunctionSubclass():
            return self._copy if self._version == self._copied_version else None


def with_copy(tensor: torch.Tensor, copy: Copy) -> torch.Tensor:
    vars(tensor).update(_copy=copy, _copied_version=tensor._version)
    tensor.__class__ = Copied
    return tensor


def _pinned_and_copied(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        return tensor
    if tensor.layout != torch.strided or tensor.is_nested or torch.is_inference_mode_enabled():
        return tensor.pin_memory()
    pinned = tensor.pin_memory()
    # One that was pinned already is the data set's own, and may come again.
    is_ours = pinned is not tensor and type(pinned) is torch.Tensor and not pinned.requires_grad
    if not is_ours or Copy.waiting_bytes + pinned.nbytes > _room(torch.cuda.current_device()):
        return pinned
    return with_copy(pinned, Copy(pinned))


def _destination(move: Any, args: Any, kwargs: Any) -> torch.device:
    """There are many ways to name a device, so ask the call itself, with nothing to copy."""
    empty = args[0].new_empty((0,) * max(args[0].ndim, 1))
    device: torch.device = move(empty, *args[1:], **kwargs).device
    return device


def _made_plain(tensor: torch.Tensor) -> None:
    if copy := vars(tensor).pop("_copy", None):
        del vars(tensor)["_copied_version"]
        tensor.__class__ = torch.Tensor
        copy.wait()


@cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@cache
def _room(index: int) -> float:
    return _MOST_MEMORY_SHARE * torch.cuda.get_device_properties(index).total_memory
