"""Backward passes that stop short of the weights whose gradients nobody uses.

The forward pass and its graph stay as they are, and each backward pass is only told which leaves it
is for. So `requires_grad`, `torch.autograd.grad` and the gradients of inputs are untouched.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hotlap.pytorch.tensors import nodes_of
from hotlap.unread import watching
from hotlap.unread.foresight import mention_of_gradients
from hotlap.unread.watching import Access

# Their backward only computes gradients. Another's may do anything, such as call a module's hooks.
_PURE_FUNCTIONS = ("hotlap.knobs.layers.", "hotlap.nn.")
# The weights that a backward pass of this process has left out.
SKIPPED: WeakIdKeyDictionary = WeakIdKeyDictionary()


class IdleGradients(watching.Listener):
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        # Those whose gradient lacks some passes, since it was last cleared.
        self._incomplete: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._idle: set[int] = set()
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The graph of a backward pass that is under way, and skips some of it.
        self._graph: list[Any] = []
        self._has_updated = False
        self.passes = self.weights = 0
        # Why it skips nothing any more, and which gradient was then read too late.
        self.obstacle = self.late_read = ""

    def add_model(self, model: nn.Module) -> None:
        watching.listen(self)
        self._modules.update(model.modules())
        for name, weight in model.named_parameters():
            if type(weight) is nn.Parameter:
                self._names[weight] = name

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        optimizer.register_step_post_hook(self._after_update)

    def on_weights_held(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def on_access(self, weight: torch.Tensor, access: Access) -> None:
        if access is Access.CLEARING:
            if self._incomplete:
                self._incomplete.pop(weight, None)
        elif id(weight) not in self._idle:
            return
        elif weight in self._incomplete:
            self._incomplete.clear()
            self.late_read = (
                f"the job used the gradient of `{self._names[weight]}`, which lacks the backward "
                "passes that were skipped"
            )
            self.obstacle = self.late_read
            self._say(f"stops: {self.late_read}. For the plain job's results, run it without")
        elif access is Access.READING and weight in self._names and id(weight) not in self._held():
            self._stand_down(f"the job reads the gradient of `{self._names[weight]}`")

    def on_tensor_hook(self) -> None:
        self._stand_down("the job asks for the gradient of an activation")

    def only_needed(self, roots: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        if self.obstacle or not all(isinstance(root, torch.Tensor) for root in roots):
            return ()
        held = self._held()
        if not any(each.requires_grad and id(each) not in held for each in self._names):
            return ()
        if watching.is_distributed():
            self._stand_down("the job is distributed, and its ranks exchange every gradient")
            return ()
        if nn.modules.module._global_backward_hooks or any(
            m._backward_hooks for m in self._modules
        ):
            self._stand_down("a module has a backward hook")
            return ()
        needed = [root for root in roots if root.is_leaf and root.requires_grad]
        idle: list[torch.Tensor] = []
        for node in (graph := list(nodes_of(roots))):
            if isinstance(node, BackwardCFunction):
                kind = node._forward_cls  # type: ignore[attr-defined]
                if not kind.__module__.startswith(_PURE_FUNCTIONS):
                    self._stand_down(f"the backward pass runs Python code, in {kind.__name__}")
                    return ()
            elif _is_batch_norm(node.__class__) and _is_run_again(node):
                self._stand_down("a checkpoint updates batch norm's statistics a second time")
                return ()
            elif (leaf := getattr(node, "variable", None)) is not None:
                is_idle = leaf in self._names and id(leaf) not in held
                (idle if is_idle and not watching.has_own_hooks(leaf) else needed).append(leaf)
        self._idle.update(map(id, idle))
        # The first step is whole, so that whoever reads these gradients is seen to do so in time.
        if not (self._has_updated and idle and needed):
            return ()
        if not self.passes and (mention := mention_of_gradients()):
            self._stand_down(f"the job may read them later, as {mention}")
            return ()
        for weight in idle:
            self._incomplete[weight] = SKIPPED[weight] = True
        self.passes, self.weights = self.passes + 1, len(idle)
        self._graph = graph
        return tuple(needed)

    def after_backward(self, keeps_graph: bool) -> None:
        """A node frees its activations when it runs, so the skipped ones would hold theirs."""
        graph, self._graph = self._graph, []
        for node in () if keeps_graph else graph:
            for name in _saved_by(node.__class__):
                with suppress(RuntimeError):  # it has run, or saved nothing
                    saved = getattr(node, name)
                    for each in saved if isinstance(saved, tuple) else (saved,):
                        each.register_hooks(lambda _: None, _refuse_second_pass)

    def _after_update(self, *_: object) -> None:
        if not self._has_updated:
            self._has_updated = True
            # One that was made before the recipe came may not step for a long while.
            self._optimizers |= {o for o in gc.get_objects() if issubclass(type(o), Optimizer)}

    def _held(self) -> set[int]:
        groups = (g for each in self._optimizers for g in getattr(each, "param_groups", ()))
        return {id(weight) for group in groups for weight in group["params"]}

    def _stand_down(self, reason: str) -> None:
        if not self.obstacle:
            self.obstacle = reason
            if self._idle:
                self._say(f"computes every gradient: {reason}")
        if not self._incomplete:
            self._idle.clear()


@cache
def _is_batch_norm(kind: type) -> bool:
    return "BatchNorm" in kind.__name__ and hasattr(kind, "_raw_saved_input")


def _is_run_again(node: Any) -> bool:
    """In training mode, by a checkpoint, which recomputes only what the backward pass asks for."""
    if not getattr(node, "_saved_training", True):
        return False
    hook = getattr(node._raw_saved_input, "unpack_hook", None)  # which older versions lack
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


@cache
def _saved_by(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _refuse_second_pass(_: None) -> torch.Tensor:
    raise RuntimeError("Trying to backward through the graph a second time: use retain_graph=True")
