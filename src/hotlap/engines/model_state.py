"""What a converted model has baked in, and a test that is cheap enough for every call."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hotlap.engines.own_code import Forwards
from hotlap.engines.shelf import digest
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.calls import SLOT
from hotlap.pytorch.weight_watch import WeightWatch

_BOOKKEEPING = {*vars(nn.Module()), SLOT, "forward"} - {"training"}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# Their hooks only compute weights or count operators, so nobody waits for them to be called.
_UNNOTICED_HOOKS = ("torch.nn.utils.", "torch.utils.", "hotlap.")
_LONGEST_CONTAINER = 256
_SMALL_BYTES = 4096
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


class ModelState:
    """A model's parts, modes, attributes and hooks. `weights` watches its values, if asked to."""

    def __init__(self, model: nn.Module, weights: bool) -> None:
        self._modules = list(model.modules())
        self._forwards = Forwards(self._modules)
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

        tensors: dict[str, torch.Tensor] = dict(model.named_parameters())
        tensors |= model.named_buffers()
        for place, (name, value) in enumerate(zip(self._names, self._values, strict=True)):
            for index, tensor in enumerate(filter(torch.is_tensor, _described(value, depth=1))):
                tensors[f"{name} ({place}.{index})" if name in tensors else name] = tensor
        self.is_watchable = all(map(has_plain_memory, tensors.values()))
        self._tensors = tensors if weights and self.is_watchable else {}
        # Enough to tell that a model is still being trained, without reading all of it each time.
        small = {name: t for name, t in self._tensors.items() if t.nbytes <= _SMALL_BYTES}
        self.weights = WeightWatch(small)
        self._hooks_made, self._has_hooks = -1, False

    def watch_all_weights(self) -> None:
        self.weights.add(self._tensors)

    def holds(self) -> bool:
        """Every loop here runs in C, and an object that is still the same is not compared."""
        try:
            return (
                list(map(dict.get, self._owners, self._names)) == self._values
                and self._containers == self._copies
                and self._forwards.hold()
            )
        except (RuntimeError, ValueError):  # from comparing a tensor or an array with another
            return False

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within the block, the model has the parts and attributes that it had."""
        if self.holds():
            yield
            return
        now = list(map(dict.get, self._owners, self._names)), list(map(copy.copy, self._containers))
        self._install(self._values, self._copies)
        try:
            yield
        finally:
            self._install(*now)

    def _install(self, values: list[Any], contents: list[Any]) -> None:
        for owner, name, value in zip(self._owners, self._names, values, strict=True):
            if value is None and name == "forward":
                owner.pop(name, None)
            elif owner.get(name) is not value:
                owner[name] = value
        for container, content in zip(self._containers, contents, strict=True):
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)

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
        parts: list[object] = [part for t in self._tensors.values() for part in (t, t.device)]
        for module, forward in zip(self._modules, self._forwards.now(), strict=True):
            parts += [type(module).__qualname__, list(module._modules)]
            for name in _attributes(module):
                parts += [name, *_described(vars(module)[name], depth=2)]
            parts += _described(tuple(forward), depth=1)
        # Copies, since a tensor that NumPy has read looks shared from then on.
        readable = (p for p in parts if not isinstance(p, torch.Tensor) or has_plain_memory(p))
        return digest(p.detach().clone() if isinstance(p, torch.Tensor) else p for p in readable)


def _is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not module._modules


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
        if isinstance(inside, dict):  # Python's hashes differ between processes
            inside = [item for name, item in inside.items() if not str(name).endswith("_hash")]
        for item in inside:
            yield from _described(item, depth - 1)
