"""How much memory a generation's key-value cache takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hotlap.pytorch.aliases import has_plain_memory

_CACHE_BUFFER = re.compile(r"(k|v|keys?|values?)_?cache|cache_?(k|v)")
_DEEPEST = 6


def cache_bytes(model: nn.Module, carried: Sequence[Any]) -> int:
    """`carried` is what one call handed to the next. A model may also keep its cache in buffers."""
    # Beside a cache that is an object, tensors are such things as the encoder's output.
    held = list(_tensors([each for each in carried if not isinstance(each, torch.Tensor)]))
    buffers = [each for name, each in model.named_buffers() if _CACHE_BUFFER.search(name)]
    with torch._C.DisableTorchFunction():
        tensors = filter(has_plain_memory, [*(held or _tensors(carried)), *buffers])
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.ndim > 1)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _DEEPEST and not isinstance(value, nn.Module | type):
        items = (
            value if isinstance(value, Mapping | tuple | list) else getattr(value, "__dict__", ())
        )
        for item in items.values() if isinstance(items, Mapping) else items:
            yield from _tensors(item, depth + 1)
