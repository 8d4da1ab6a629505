"""Hearing of backward passes, of optimizers, and of whoever touches a weight's `.grad`.

PyTorch has no hooks for these, so they are patched for as long as anyone listens.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.optim import Optimizer

# The gradient itself, without telling anyone.
GRADIENT: Any = vars(torch._C.TensorBase)["grad"]


class Access(Enum):
    CLEARING = auto()
    BY_SGD = auto()
    READING = auto()


class Listener:
    def on_access(self, weight: torch.Tensor, access: Access) -> None:
        """Before the gradient is handed out or cleared."""

    def on_tensor_hook(self) -> None:
        """Someone wants the gradient of a tensor that is no weight."""

    def on_weights_held(self, optimizer: Optimizer) -> None:
        pass

    def only_needed(self, roots: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        """The leaves that this backward pass is confined to; none for a whole pass."""
        return ()

    def after_backward(self, keeps_graph: bool) -> None:
        pass

    def returned(self, leaf: object, gradient: Any) -> Any:
        """What `torch.autograd.grad` is to give for this leaf."""
        return gradient


_LISTENERS: weakref.WeakSet[Listener] = weakref.WeakSet()
_PATCHES = ExitStack()


def listen(listener: Listener) -> None:
    """Until `stop`, or until nothing else refers to the listener."""
    if "grad" not in vars(nn.Parameter):
        _install()
    _LISTENERS.add(listener)


def stop(listener: Listener | None = None) -> None:
    if listener:
        _LISTENERS.discard(listener)
    if not _LISTENERS:
        _PATCHES.close()


def _install() -> None:
    def around(owner: object, name: str, handle: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            return handle(original, *args, **kwargs)

        _PATCHES.enter_context(patch.object(owner, name, patched))

    gradient = property(_get, _set, lambda weight: _set(weight, None))
    _PATCHES.callback(delattr, nn.Parameter, "grad")
    nn.Parameter.grad = gradient  # type: ignore[assignment]
    around(torch.autograd, "_engine_run_backward", _backward)
    around(Optimizer, "add_param_group", _add_group)
    around(torch.Tensor, "register_hook", _hook)
    around(torch.Tensor, "retain_grad", _hook)


def _get(weight: torch.Tensor) -> Any:
    if not torch.compiler.is_compiling() and (access := _access_by(sys._getframe(1))):
        for listener in _LISTENERS:
            listener.on_access(weight, access)
    return GRADIENT.__get__(weight)


def _set(weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if gradient is None and not torch.compiler.is_compiling():
        for listener in _LISTENERS:
            listener.on_access(weight, Access.CLEARING)
    GRADIENT.__set__(weight, gradient)


def _access_by(frame: FrameType) -> Access | None:
    """None for those that only carry a gradient along, as `model.to` and hotlap itself do."""
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    if module in ("torch.nn.modules.module", "torch.optim.optimizer"):
        if function == "zero_grad":
            return Access.CLEARING
        if function == "_apply":
            return None
    if module.startswith("hotlap."):
        return None
    return Access.BY_SGD if module == "torch.optim.sgd" else Access.READING


def _backward(run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    listeners = list(_LISTENERS)
    stop()
    if len(args) < 4:
        return run(roots, *args, **kwargs)
    seeds, retains, creates_graph, leaves, *rest = args
    if kwargs.get("accumulate_grad"):
        for listener in () if creates_graph else listeners:
            leaves = leaves or listener.only_needed(roots)
        result = run(roots, seeds, retains, creates_graph, leaves, *rest, **kwargs)
        for listener in listeners:
            listener.after_backward(keeps_graph=retains)
        return result
    found = run(roots, *args, **kwargs)
    for listener in listeners:
        found = tuple(map(listener.returned, leaves, found))
    return found


def _add_group(add: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    add(optimizer, *args, **kwargs)
    for listener in _LISTENERS:
        listener.on_weights_held(optimizer)


def _hook(register: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (torch.compiler.is_compiling() or tensor.is_leaf or any(map(_is_ours, args))):
        for listener in list(_LISTENERS):
            listener.on_tensor_hook()
    return register(tensor, *args, **kwargs)


def has_own_hooks(weight: torch.Tensor) -> bool:
    hooks = [*(weight._backward_hooks or {}).values()]
    return bool(weight._post_accumulate_grad_hooks) or not all(map(_is_ours, hooks))


def _is_ours(hook: Any) -> bool:
    """A knob's hook only tidies the gradient, and a trial's only records what there is."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(("hotlap.knobs.", "hotlap.scripts.replay", "hotlap.profiling."))


def is_distributed() -> bool:
    """DDP waits for every gradient, through hooks that Python can't see."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()
