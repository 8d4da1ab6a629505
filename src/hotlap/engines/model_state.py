"""What a converted model has baked in, and a test that is cheap enough for every call."""

import copy
import ctypes
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hotlap.engines.shelf import digest
from hotlap.pytorch.calls import SLOT

_BOOKKEEPING = {*vars(nn.Module()), SLOT, "forward"} - {"training"}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# Their hooks only compute weights or count operators, so nobody waits for them to be called.
_UNNOTICED_HOOKS = ("torch.nn.utils.", "torch.utils.", "hotlap.")
_LONGEST_CONTAINER = 256
_WHOLE_BYTES, _WINDOW_BYTES = 512, 64
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)

_version = attrgetter("_version")


class ModelState:
    """A model's parts, modes, attributes and, with `weights`, the values of its tensors."""

    def __init__(self, model: nn.Module, weights: bool) -> None:
        self._modules = list(model.modules())
        # PyTorch's own layers have most of the attributes, and scripts seldom change those.
        watched = [
            (vars(module), name)
            for module in self._modules
            for name in (["training"] if _is_builtin(module) else ["forward", *_attributes(module)])
        ]
        self._owners, self._names = [each for each, _ in watched], [name for _, name in watched]
        self._values = list(map(dict.get, self._owners, self._names))
        held = {id(each): each for each in map(_container, self._values) if each is not None}
        registries = (getattr(module, name) for module in self._modules for name in _REGISTRIES)
        self._containers = [*held.values(), *(r for r in registries if r and isinstance(r, dict))]
        self._copies = list(map(copy.copy, self._containers))

        loose = (part for value in self._values for part in _described(value, depth=1))
        tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, loose)]
        self.is_watchable = all(map(_is_ordinary, tensors))
        self._tensors = tensors if weights and self.is_watchable else []
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._versions = list(map(_version, self._counted))
        # Edits through `.data` or numpy are not counted, so a few bytes of each are looked at.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._windows = [_window(t) for t in self._tensors if t.is_cpu and t.numel()]
        self._bytes = b"".join(self._windows)
        self._hooks_made, self._has_hooks = -1, False

    def holds(self) -> bool:
        """Every loop here runs in C, and an object that is still the same is not compared."""
        try:
            return (
                list(map(dict.get, self._owners, self._names)) == self._values
                and self._containers == self._copies
                and list(map(_version, self._counted)) == self._versions
                # Before the windows, which may only be read while the memory is the tensors'.
                and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
                and b"".join(self._windows) == self._bytes
            )
        except (RuntimeError, ValueError):  # from comparing a tensor or an array with another
            return False

    def has_hooks(self) -> bool:
        """Whether the user's code would miss the calls of these modules."""
        if self._has_hooks or self._hooks_made != RemovableHandle.next_id:
            self._hooks_made = RemovableHandle.next_id
            tables = [getattr(module, f"_{kind}") for module in self._modules for kind in _HOOKS]
            tables += [getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS]
            self._has_hooks = any(
                not str(getattr(hook, "__module__", "")).startswith(_UNNOTICED_HOOKS)
                for table in tables
                for hook in table.values()
            )
        return self._has_hooks

    def digest(self) -> str:
        """Of all of it as it is now, the same in every process. It reads every weight."""
        parts: list[object] = [part for t in self._tensors for part in (t, t.device)]
        for module in self._modules:
            parts += [type(module).__qualname__, list(module._modules)]
            for name in _attributes(module):
                parts += [name, *_described(vars(module)[name], depth=2)]
            if not _is_builtin(module):
                parts += _described(vars(module).get("forward"), depth=0)
        return digest(p for p in parts if not isinstance(p, torch.Tensor) or _is_ordinary(p))


def _is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not module._modules


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its values are in one block of memory of its own."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_plain = is_dense and type(tensor) in (torch.Tensor, nn.Parameter)
    return is_plain and (not tensor.numel() or tensor.untyped_storage().nbytes() > 0)


def _attributes(module: nn.Module) -> list[str]:
    return [name for name in vars(module) if name not in _BOOKKEEPING]


def _container(value: Any) -> list[Any] | dict[Any, Any] | set[Any] | None:
    """What can change inside an attribute, such as a list of results or a configuration."""
    if not (isinstance(value, list | dict | set | torch.Tensor) or callable(value)):
        value = getattr(value, "__dict__", None)
    is_short = isinstance(value, list | dict | set) and len(value) <= _LONGEST_CONTAINER
    return value if is_short else None


def _described(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, (*_PLAIN, torch.Tensor)):
        yield value
        return
    code = getattr(value, "__code__", None)
    yield getattr(value, "__qualname__", type(value).__qualname__), code and code.co_firstlineno
    inside = value if isinstance(value, tuple) else _container(value)
    if depth and inside and not isinstance(inside, set):
        for item in inside.values() if isinstance(inside, dict) else inside:
            yield from _described(item, depth - 1)


def _window(tensor: torch.Tensor) -> memoryview:
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    size = span * tensor.element_size()
    start, length = (0, size) if size <= _WHOLE_BYTES else (size // 2, _WINDOW_BYTES)
    return memoryview((ctypes.c_char * length).from_address(tensor.data_ptr() + start))
