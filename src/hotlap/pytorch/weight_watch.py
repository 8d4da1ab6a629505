"""Noticing that a model's weights are no longer those that frozen code has built in.

Version counters miss what is written through `.data`, and reading every weight at each call would
take as long as a small call. So each weight's memory is marked copy-on-write, with nothing to
share it with. Whatever asks to write there takes the mark off, and only then is the weight read.
"""

import itertools
import weakref
import zlib
from dataclasses import dataclass

import torch
from torch import nn

from hotlap.pytorch.aliases import has_plain_memory, viewers

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Each mark has a number, so that a watch can tell its own from another's on shared weights.
_MARKS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_NUMBERS = itertools.count()


@dataclass
class _Watched:
    name: str
    tensor: torch.Tensor
    checksum: int
    version: int
    mark: int | None
    exposure: int


class WeightWatch:
    """Ask for `change` before each call of the frozen code, and say `called` after it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._watched: dict[int, _Watched] = {}
        self._obstacle = self._watch_new_tensors()

    def change(self) -> str | None:
        """Why the weights can't be taken for what they were, if they can't."""
        if self._obstacle:
            return self._obstacle
        for each in self._watched.values():
            tensor = each.tensor
            if _mark_of(tensor) == each.mark and _version(tensor) == each.version:
                continue
            if _checksum(tensor) != each.checksum:
                return f"`{each.name}` has changed"
            if _exposure(tensor) > each.exposure or not _mark(tensor):
                return _unseen(each.name)
            each.version, each.mark = _version(tensor), _mark_of(tensor)
        return None

    def called(self, has_frozen: bool) -> None:
        """`has_frozen` says that this call built weights in, and so made views of its own."""
        # Kernels ask to write what they only read.
        for each in [each for each in self._watched.values() if not _is_marked(each.tensor)]:
            if _mark(each.tensor):
                each.mark = _mark_of(each.tensor)
        if has_frozen:
            self._obstacle = self._watch_new_tensors(own_views=True)
            for each in self._watched.values():
                each.exposure = _exposure(each.tensor)

    def _watch_new_tensors(self, own_views: bool = False) -> str | None:
        for name, tensor in _constants_of(self._model).items():
            if id(tensor) in self._watched:
                continue
            if not (has_plain_memory(tensor) and _mark(tensor)):
                return _unseen(name)
            if (exposure := _exposure(tensor)) > 1 and not own_views:
                return _unseen(name)
            self._watched[id(tensor)] = _Watched(
                name, tensor, _checksum(tensor), _version(tensor), _mark_of(tensor), exposure
            )
        return None


def _constants_of(model: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def _unseen(name: str) -> str:
    return f"`{name}` may share its memory with NumPy, a file or a process, and change unnoticed"


def _mark(tensor: torch.Tensor) -> bool:
    if _mark_of(tensor) is None:
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # the memory isn't PyTorch's own
            return False
        _MARKS[tensor.untyped_storage()] = next(_NUMBERS)
    return True


def _mark_of(tensor: torch.Tensor) -> int | None:
    return _MARKS.get(tensor.untyped_storage()) if _is_marked(tensor) else None


def _exposure(tensor: torch.Tensor) -> int:
    """How many views of it may be NumPy's, which write without asking. Such memory can't grow."""
    storage = tensor.untyped_storage()
    return 0 if storage.resizable() else viewers(storage)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _checksum(tensor: torch.Tensor) -> int:
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return zlib.crc32(copy.view(-1).view(torch.uint8).numpy().data)
