"""Finding the models, optimizers and loaders of the code that runs next, and applying a recipe."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from hotlap.basics.patching import patch, replace
from hotlap.generation import hooks
from hotlap.generation.hooks import Generation
from hotlap.pytorch.calls import Forward, never_compile, without_wrappers
from hotlap.pytorch.places import Place, calling_place, name_of
from hotlap.scripts.applier import Applier
from hotlap.scripts.direct_calls import watch_direct_calls
from hotlap.scripts.loss_scaling import LossScaling

_CHECKED_UPDATES = 4


class Attachment:
    """A *root* is an outermost module that has parameters and is called."""

    watches_backward = False

    def __init__(self, applier: Applier) -> None:
        self.applier = applier
        # Weak, so that a script that makes model after model can still free them.
        self.roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self.places: dict[str, Place | None] = {}
        # True within a root's call or a loader's, where nothing more is of interest.
        self.is_busy = False
        self.calls = self._updates_so_far = 0
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._root_of: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._thread = threading.get_ident()
        self.scaling = LossScaling(self) if applier.needs_loss_scaling else None

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    def attach(self, stack: ExitStack) -> None:
        """Until `stack` closes."""
        plain_call = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.is_busy or get_eval_frame_callback():
                return plain_call(module, *args, **kwargs)
            return self._outermost(plain_call, module, args, kwargs)

        never_compile(call.__code__)  # or all modules would share this frame's recompile limit
        replace(stack, nn.Module, "__call__", call)
        watch_direct_calls(stack, self.is_passive)
        patch(stack, DataLoader, "__iter__", self.outermost(self.iterate))
        stack.callback(self.applier.release_loaders)
        patch(stack, Optimizer, "__init__", self._make_optimizer)
        for kind in (nn.Module, nn.RNNBase):
            patch(stack, kind, "__getstate__", lambda get, module: without_wrappers(get(module)))
        patch(stack, nn.Module, "_replicate_for_data_parallel", _plain_replica)
        if self.applier.context.mode == "infer":
            hooks.install()
            patch(stack, hooks, "enter", self.outermost(self._enter_generation))
        if self.scaling:
            self.scaling.attach(stack)
        if self.scaling or self.watches_backward:
            for owner in (torch.Tensor, torch.autograd):
                patch(stack, owner, "backward", self.outermost(self.backward))
        for register, hook in (
            (register_optimizer_step_pre_hook, self.before_update),
            (register_optimizer_step_post_hook, self.after_update),
        ):
            stack.callback(register(self._hook(hook)).remove)

    def is_passive(self) -> bool:
        return (
            is_compiling()
            or self.is_busy
            or threading.get_ident() != self._thread
            or bool(get_eval_frame_callback())
        )

    def outermost(self, handle: Callable[..., Any]) -> Callable[..., Any]:
        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self.is_passive():
                return original(*args, **kwargs)
            return handle(original, *args, **kwargs)

        return around

    def busy(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, self.is_busy = self.is_busy, True
        try:
            return work(*args, **kwargs)
        finally:
            self.is_busy = before

    def call_model(
        self, call: Forward, module: nn.Module, root: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """`module` is `root`, or a part of it that the script calls directly."""
        return self.busy(call, module, *args, **kwargs)

    def generate(self, generation: Generation, root: nn.Module, run: Callable[[], Any]) -> Any:
        return self.busy(run)

    def iterate(self, iterate: Callable[..., Iterator[Any]], loader: DataLoader[Any]) -> Any:
        return self.busy(self.applier.iterate, iterate, loader)

    def note_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        known = self.optimizers
        self._optimizers += [weakref.ref(new) for new in optimizers if new not in known]

    def keep_optimizers(self, is_wanted: Callable[[Optimizer], bool]) -> None:
        self._optimizers = [weakref.ref(each) for each in self.optimizers if is_wanted(each)]

    def backward(self, backward: Forward, /, *args: Any, **kwargs: Any) -> None:
        if self.scaling:
            self.busy(self.scaling.backward, backward, *args, **kwargs)
        else:
            self.busy(backward, *args, **kwargs)

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._updates_so_far += 1
        self.applier.on_optimizer(optimizer)
        return self.scaling.before_update(optimizer, args, kwargs) if self.scaling else None

    def after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.scaling:
            self.scaling.after_update()

    def _hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: None if self.is_passive() else hook(*arguments)

    def _make_optimizer(
        self, make: Forward, optimizer: Optimizer, /, *args: Any, **kw: Any
    ) -> None:
        make(optimizer, *args, **kw)
        if not self.is_busy:
            self.note_optimizers([optimizer])
            self.places[f"optimizer {id(optimizer)}"] = calling_place()

    def _outermost(self, call: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return call(module, *args, **kwargs)
        root = self._known_root(module)
        if root is None:
            if next(module.parameters(), None) is None and not _is_scripted_model(module):
                return call(module, *args, **kwargs)  # a loss or a transform
            if any(map(nn.parameter.is_lazy, module.parameters())):
                return self.busy(call, module, *args, **kwargs)
            self.busy(self._add_root, root := module)
        self.calls += 1
        return self.call_model(call, module, root, args, kwargs)

    def _enter_generation(self, _: Forward, generation: Generation, run: Callable[[], Any]) -> Any:
        if (root := self._known_root(generation.model)) is None:
            self.busy(self._add_root, root := generation.model)
        self.calls += 1
        return self.generate(generation, root, run)

    def _known_root(self, module: nn.Module) -> nn.Module | None:
        return self._root_of.get(id(module)) if id(module) in self._known else None

    def _add_root(self, root: nn.Module) -> None:
        parts = {id(part): part for part in root.modules()}
        for name, earlier in list(self.roots.items()):
            if id(earlier) in parts:  # it was called alone first, say to find a shape
                self.applier.release(earlier)
                del self.roots[name]
        self._known.update(parts)
        self._root_of.update(dict.fromkeys(parts, root))
        name = name_of(root)
        while name in self.roots:
            name += "_"
        self.roots[name] = root
        # One that turns up later only to evaluate, such as a metric's, was in no trial's checks.
        if torch.is_grad_enabled() or self._updates_so_far < _CHECKED_UPDATES:
            self.applier.on_model(root, self.optimizers)
            if self.scaling:
                self.scaling.on_model(root)


def _plain_replica(replicate: Forward, module: nn.Module) -> Any:
    replica: nn.Module = replicate(module)
    without_wrappers(vars(replica))
    return replica


def _is_scripted_model(module: nn.Module) -> bool:
    """Freezing turns the parameters into constants."""
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")
