"""Noticing that a model's weights are no longer those that a converted form has built in.

Version counters miss what is written through `.data`, and reading every weight at each call would
take as long as a small call. So each weight's memory is marked copy-on-write, with nothing to
share it with. Whatever asks to write there takes the mark off, and only then is the weight read.
NumPy and other processes write without asking, so what they can reach is read at every call.
"""

import functools
import itertools
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from hotlap.pytorch.aliases import has_plain_memory, make_private

# What may be read at every call: a little, and more for each second that the call takes.
_READ_BYTES, _READ_BYTES_PER_SECOND = 2**20, 10**8

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Each mark has a number, so that a watch can tell its own from another's on shared weights.
_MARKS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_NUMBERS = itertools.count()


@dataclass
class _Watched:
    name: str
    tensor: torch.Tensor
    checksum: object
    mark: int | None = None
    outline: object = None


class WeightWatch:
    """Before each call of the form, ask for an `obstacle` and then for a `change`."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._watched: dict[int, _Watched] = {}
        self._exposed: dict[str, int] = {}
        self._special = ""
        self.add(tensors)

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if not has_plain_memory(tensor):
                self._special = f"`{name}` is of a special kind, such as sparse or sharded"
            elif id(tensor) not in self._watched:
                self._watched[id(tensor)] = each = _Watched(name, tensor, _checksum(tensor))
                self._mark(each)
                each.outline = _outline(tensor)

    def obstacle(self, call_seconds: float = 0.0) -> str:
        """Why asking for `change` at every call would not do, if it wouldn't."""
        if sum(self._exposed.values()) <= _READ_BYTES + _READ_BYTES_PER_SECOND * call_seconds:
            return self._special
        name = max(self._exposed, key=self._exposed.__getitem__)
        return f"`{name}` may share its memory with NumPy or a process, and change unnoticed"

    def change(self) -> str:
        for each in self._watched.values():
            tensor = each.tensor
            is_untouched = each.mark is not None and _mark_of(tensor) == each.mark
            if not (is_untouched and _outline(tensor) == each.outline):
                if not has_plain_memory(tensor) or _checksum(tensor) != each.checksum:
                    return f"`{each.name}` has changed"
                self._mark(each)
                each.outline = _outline(tensor)
        return ""

    def called(self) -> None:
        """Generated kernels ask to write what they only read. This spares reading it again."""
        for each in self._watched.values():
            if not _is_marked(each.tensor):
                self._mark(each)

    def _mark(self, each: _Watched) -> None:
        tensor = each.tensor
        if each.name in self._exposed:
            return
        if _mark_of(tensor) is None and make_private(tensor):
            torch._lazy_clone(tensor.detach())
            _MARKS[tensor.untyped_storage()] = next(_NUMBERS)
        each.mark = _mark_of(tensor)
        if each.mark is None:
            self._exposed[each.name] = tensor.nbytes


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the tensor's memory until either is written, where that is safe."""
    storage = tensor.untyped_storage()
    if storage.resizable() or (isinstance(tensor, nn.Parameter) and make_private(tensor)):
        if _MARKS and not _is_marked(tensor):  # or a watch would take this mark for its own
            _MARKS.pop(storage, None)
        with suppress(RuntimeError):  # shared memory, for one
            return torch._lazy_clone(tensor)
    return tensor.clone()


@contextmanager
def numpy_gets_copies() -> Iterator[None]:
    """Exporters read weights through NumPy, which would leave them looking shared for good."""
    readers, numpy = {threading.current_thread()}, torch.Tensor.numpy

    @functools.wraps(numpy)
    def of_copy(tensor: torch.Tensor, **options: Any) -> Any:
        is_ours = threading.current_thread() in readers and has_plain_memory(tensor)
        is_watched = is_ours and tensor.untyped_storage() in _MARKS
        return numpy(tensor.clone() if is_watched else tensor, **options)

    try:
        with patch.object(torch.Tensor, "numpy", of_copy):
            yield
    finally:
        readers.clear()  # another thread's patch may put this one back


def _mark_of(tensor: torch.Tensor) -> int | None:
    return _MARKS.get(tensor.untyped_storage()) if _is_marked(tensor) else None


def _outline(tensor: torch.Tensor) -> object:
    """What changes while the mark stays: in a call, or by `w.data = w.data[1:]`."""
    version = 0 if tensor.is_inference() else tensor._version
    return version, tensor.shape, tensor.stride(), tensor.storage_offset()


def _checksum(tensor: torch.Tensor) -> object:
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    content = zlib.crc32(copy.view(-1).view(torch.uint8).numpy().data)
    return content, tensor.shape, tensor.dtype, tensor.device
