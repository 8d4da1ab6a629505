"""The fused optimizer step."""

from typing import Any

import torch
from torch.optim import Optimizer

from hotlap.knobs.base import NO_EFFECT, Code, Knob
from hotlap.knobs.opportunities import Opportunity, relieving, updating_weights
from hotlap.knobs.optimizer.closures import Arguments, once_gradients_exist
from hotlap.knobs.situation import Situation
from hotlap.pytorch.aliases import is_dense, memory_order
from hotlap.recipe import Value

_FUSABLE = ("Adam", "AdamW", "SGD")
_MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_OTHER_LAYOUT = "a weight has gaps in memory, or another layout than its gradient or its state"


class FusedOptimizer(Knob):
    """Sets `fused` only during `step()`, so that checkpoints never carry it."""

    name = "fused_optimizer"
    summary = "Update all parameters in one kernel (Adam, AdamW, SGD)"
    modes = ("train",)
    turns_off = True
    why_no_opportunity = "the optimizer is fused already"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.optimizer not in _FUSABLE:
            return f"{situation.optimizer} has no fused form; {', '.join(_FUSABLE)} do"
        return None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        found = updating_weights(situation)
        return [] if situation.is_fused else [relieving({cls.name: "on"}, found, 0.7)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        line = (
            f"optimizer = torch.optim.{situation.optimizer}(model.parameters(), "
            f"fused={value == 'on'})  # with your other arguments"
        )
        return Code(optimizer=(line,), optimizer_arguments=f"fused={value == 'on'}")

    def on_process(self) -> None:
        self._own: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._changed_steps = 0
        self._obstacle = "the optimizer never stepped"

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if type(optimizer).__name__ not in _FUSABLE or "fused" not in optimizer.defaults:
            # One of a script's several, or another library's of the same name.
            self._obstacle = f"{type(optimizer).__name__} has no fused form"
            return
        if self.value == "off":
            # Or a GradScaler would leave unscaling and skipping to a kernel that doesn't run.
            vars(optimizer).pop("_step_supports_amp_scaling", None)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(lambda *_: self._restore())
        optimizer.register_state_dict_pre_hook(lambda _: self._restore())  # after a failed step

    def read_back(self) -> str:
        if not self._changed_steps:
            return NO_EFFECT + self._obstacle
        return "fused kernel" if self.value == "on" else "unfused kernels"

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        return once_gradients_exist(args, kwargs, lambda: self._switch(optimizer), self._restore)

    def _switch(self, optimizer: Optimizer) -> None:
        self._restore()
        fused = self.value == "on"
        for group in optimizer.param_groups:
            if bool(group.get("fused")) == fused:
                self._obstacle = f"it was already {self.value}"
            elif fused and (obstacle := _prepare_to_fuse(optimizer, group)):
                self._obstacle = obstacle
                if obstacle == _OTHER_LAYOUT:
                    self.say(f"leaves a group unfused: {obstacle}")
            elif not fused and getattr(optimizer, "found_inf", None) is not None:
                # A script's optimizer is first met inside a step, when that is already arranged.
                self._obstacle = "a GradScaler had left its only step to the fused kernel"
            else:
                if not fused:
                    _prepare_to_unfuse(optimizer, group)
                self._own.append((group, {key: group[key] for key in ("fused", "foreach")}))
                group.update(fused=fused, foreach=False if fused else None)
                self._changed_steps += 1

    def _restore(self) -> None:
        while self._own:
            group, own = self._own.pop()
            group.update(own)


def _prepare_to_unfuse(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """The other kernels would wait for each step count that the fused one left on the device."""
    if group.get("capturable"):
        return
    for parameter in group["params"]:
        state = optimizer.state.get(parameter, {})
        if "step" in state and not state["step"].is_cpu:
            state["step"].data = state["step"].cpu()


def _prepare_to_fuse(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    """Put the step counts where the kernel expects them, or say what prevents fusing."""
    if group.get("differentiable"):
        return "the optimizer is differentiable"
    with_state, elsewhere = set(), []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse or not gradient.is_floating_point():
            return "some gradients are sparse or complex"
        state = optimizer.state.get(parameter, {})
        if not _are_laid_out_alike(parameter, [gradient, *map(state.get, _MOMENTS)]):
            return _OTHER_LAYOUT
        with_state.add(state.get("momentum_buffer") is not None)
        if "step" in state and state["step"].device != parameter.device:
            elsewhere.append((state["step"], parameter.device))
    if len(with_state) > 1:
        return "a parameter got its first gradient late"
    for count, device in elsewhere:
        count.data = count.to(device, torch.float32)
    return None


def _are_laid_out_alike(parameter: torch.Tensor, others: list[torch.Tensor | None]) -> bool:
    """The kernel walks memory in order and ignores strides, so anything else corrupts training.

    Copying them into one layout would cut them off from the views that the job holds.
    """
    strides = parameter.stride()
    return is_dense(parameter) and all(
        other is None or other.stride() == strides or memory_order(other) == memory_order(parameter)
        for other in others
    )
