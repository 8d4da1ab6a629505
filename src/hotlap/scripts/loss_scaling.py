"""Loss scaling for a script that trains in fp16 without knowing it.

Gradients are scaled only while `backward` runs, by a power of two, so whatever the script does
with them sees their true values. Where that can't be kept up, the script goes on in fp32.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hotlap.basics.patching import patch
from hotlap.knobs.layers.precision import NO_CLOSURE_SCALING, NOTHING_TO_SKIP
from hotlap.knobs.optimizer.closures import Arguments, once_gradients_exist
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.tensors import held_by, leaves_of
from hotlap.scripts import gradients
from hotlap.scripts.applier import Applier

# By then the scale is 2**-14 or less if it was at its first value: scaling is not the cure.
_MOST_OVERFLOWS_IN_A_ROW = 30
# These hand out gradients in ways that can't be unscaled first, or get them without `backward`.
_OBSTACLES = (
    (torch.autograd, "grad"),
    (Tensor, "retain_grad"),
    (Tensor, "register_post_accumulate_grad_hook"),
    (nn.Module, "register_backward_hook"),
    (nn.Module, "register_full_backward_hook"),
    (nn.Module, "register_full_backward_pre_hook"),
)


class Script(Protocol):
    """What has been found of the script."""

    applier: Applier
    roots: weakref.WeakValueDictionary[str, nn.Module]

    @property
    def optimizers(self) -> list[Optimizer]: ...

    def outermost(self, handle: Callable[..., Any]) -> Callable[..., Any]: ...


class LossScaling:
    def __init__(self, script: Script) -> None:
        self._script, self._applier = script, script.applier
        self._obstacle: str | None = None
        # Only during a backward pass: its scale, and the leaves whose gradients carry it.
        self._scale: Tensor | None = None
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Since the scale was last updated.
        self._has_stepped = self._has_overflowed = False
        self._skipped: list[Optimizer] = []
        self._overflows_in_a_row = 0
        self._has_scaled = False
        self._unchecked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # One for each `step` in progress, since an optimizer may wrap another.
        self._hidden: list[ExitStack] = []

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The one that keeps the scale, while fp16 is in use."""
        if self._obstacle or not self._applier.is_applied("amp") or not self._script.optimizers:
            return None
        context = self._applier.context
        if not context.scaler.is_enabled():
            context.scaler = torch.amp.GradScaler(context.device.type)
        return context.scaler

    def attach(self, stack: ExitStack) -> None:
        def noting(name: str, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
            self._give_up(f"the script calls {name}, which loss scaling can't be hidden from")
            return original(*args, **kwargs)

        def scale(original: Forward, scaler: torch.amp.GradScaler, /, *args: Any, **kw: Any) -> Any:
            if scaler.is_enabled():
                self._give_up("the script has a GradScaler of its own")
            return original(scaler, *args, **kw)

        for owner, name in _OBSTACLES:
            patch(stack, owner, name, self._script.outermost(functools.partial(noting, name)))
        patch(stack, torch.amp.GradScaler, "scale", self._script.outermost(scale))
        patch(stack, Tensor, "register_hook", self._register_hook)
        patch(stack, torch.autograd, "backward", self._any_backward)

    def on_model(self, root: nn.Module) -> None:
        """Once the recipe has been applied to it."""
        self._applier.context.may_autocast = self._may_use_fp16
        trained = [parameter for parameter in root.parameters() if parameter.requires_grad]
        if any(parameter.dtype == torch.float16 for parameter in trained):
            self._give_up("the weights are in fp16, so their gradients can't hold a loss scale")
        elif any(type(parameter).__name__ == "DTensor" for parameter in trained) or any(
            type(part).__name__ == "FullyShardedDataParallel" for part in root.modules()
        ):
            self._give_up("the weights are sharded, so ranks would not agree on a loss scale")
        elif self._obstacle:
            self._give_up(self._obstacle)

    def _may_use_fp16(self) -> bool:
        # A call before there is an optimizer may be one to find a shape, or one to train by hand.
        return not self._obstacle and (not torch.is_grad_enabled() or bool(self._script.optimizers))

    def _give_up(self, reason: str) -> None:
        self._obstacle = self._obstacle or reason
        self._applier.withdraw("amp", self._obstacle)

    # Backward

    def backward(self, backward: Forward, /, *args: Any, **kwargs: Any) -> None:
        """For both `Tensor.backward` and `torch.autograd.backward`, whose arguments line up."""
        given = args[0] if args else kwargs.get("tensors")
        losses: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not self._script.optimizers:
            self._give_up(NOTHING_TO_SKIP)
        elif kwargs.get("create_graph") or any(args[3:4]):
            self._give_up("the script differentiates its gradients, which loss scaling would spoil")
        elif not all(isinstance(loss, Tensor) for loss in losses):
            self._give_up("the script calls backward on something other than tensors")
        self._update_scale()
        if (scaler := self.scaler) is None:
            backward(*args, **kwargs)
            return

        optimizers = self._script.optimizers
        held = {id(parameter): parameter for each in optimizers for parameter in held_by(each)}
        self._has_scaled = True
        self._unchecked.update(optimizers)
        self._scale = scale = scaler.scale(torch.ones((), device=self._applier.context.device))
        with torch.enable_grad():
            scaled = [loss * scale.to(loss.device) for loss in losses]
        # DDP also fills in the gradients of parameters that only other ranks have used.
        owned = (
            parameter for root in self._script.roots.values() for parameter in root.parameters()
        )
        self._include([*held.values(), *owned, *leaves_of(scaled)], scale)
        first = scaled[0] if isinstance(given, Tensor) else scaled
        try:
            if args:
                backward(first, *args[1:], **kwargs)
            else:
                backward(**kwargs | {"tensors": first})
        finally:
            leaves, self._scale = dict(self._leaves.items()), None
            self._leaves.clear()
            gradients.unscale(leaves.values(), scale)
        self._drop_if_overflowed([leaf for key, leaf in leaves.items() if key not in held])

    def _include(self, leaves: Iterable[Tensor], scale: Tensor) -> None:
        """What they have accumulated is scaled in place, where DDP expects to find it."""
        new = {id(leaf): leaf for leaf in leaves if id(leaf) not in self._leaves}
        self._leaves.update(new)
        gradients.multiply(new.values(), scale)

    def _any_backward(self, backward: Forward, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Reentrant checkpointing runs a pass within the pass, to leaves that were hidden."""
        if self._scale is not None and torch._C._current_graph_task_id() != -1:
            inner = tensors if isinstance(tensors, list | tuple) else [tensors]
            self._include(leaves_of(inner), self._scale)
        return backward(tensors, *args, **kwargs)

    def _register_hook(self, register: Forward, tensor: Tensor, hook: Forward) -> Any:
        @functools.wraps(hook)
        def with_true_gradient(gradient: Tensor | None) -> Any:
            if self._scale is None or gradient is None:
                return hook(gradient)
            return gradients.through_hook(hook, gradient, self._scale)

        return register(tensor, hook if torch.compiler.is_compiling() else with_true_gradient)

    def _drop_if_overflowed(self, leaves: Sequence[Tensor]) -> None:
        """No optimizer has these, so the only way to skip their update is a gradient of zero."""
        if not gradients.are_finite(leaves):
            gradients.clear(leaves)
            # Ranks must keep the same scale, and such a leaf may overflow on one of them alone.
            self._has_overflowed |= not _has_ranks()

    def _update_scale(self) -> None:
        """Only at the next pass is it known that every optimizer has had its turn."""
        if not self._has_stepped:
            return
        for optimizer in self._skipped:  # `grad *= 0` would not get rid of a NaN
            gradients.clear_overflowed(held_by(optimizer))
        if scaler := self.scaler:
            verdict: Any = _Verdict(self._has_overflowed, self._applier.context.device)
            scaler.unscale_(verdict)
            scaler.update()
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if self._has_overflowed else 0
        if self._overflows_in_a_row >= _MOST_OVERFLOWS_IN_A_ROW:
            self._give_up(
                f"the gradients overflowed fp16 {self._overflows_in_a_row} times in a row"
            )
        self._has_stepped, self._has_overflowed, self._skipped = False, False, []

    # Updates

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if isinstance(optimizer, torch.optim.LBFGS):
            self._give_up(NO_CLOSURE_SCALING)
        self._hidden.append(hidden := ExitStack())
        check = functools.partial(self._skip_if_overflowed, optimizer, hidden)
        return once_gradients_exist(args, kwargs, check, hidden.close)

    def after_update(self) -> None:
        if self._hidden:
            self._hidden.pop().close()

    def _skip_if_overflowed(self, optimizer: Optimizer, hidden: ExitStack) -> None:
        if not self._has_scaled and any(each.grad is not None for each in held_by(optimizer)):
            self._give_up("the gradients come from no call of backward that hotlap can see")
        if optimizer not in self._unchecked:
            return
        self._has_stepped = True
        if gradients.are_finite(held_by(optimizer)):
            self._unchecked.discard(optimizer)
            return
        self._has_overflowed = True
        self._skipped.append(optimizer)
        # A hook can't cancel the step, so it is left nothing to update. Not every optimizer
        # allows for missing gradients, and not every one reads its groups anew: hide both.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                hidden.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            hidden.callback(group.update, params=group["params"])
            group["params"] = []


class _Verdict:
    """Looks to a GradScaler like an optimizer whose one gradient did or did not overflow."""

    def __init__(self, overflowed: bool, device: torch.device) -> None:
        parameter = torch.zeros((), dtype=torch.float32, device=device)
        parameter.grad = torch.full_like(parameter, torch.inf if overflowed else 0.0)
        self.param_groups = [{"params": [parameter]}]


def _has_ranks() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )
