"""Changing what `model(...)` does, in place, without touching its class or its state_dict.

This uses the slot that `nn.Module.compile` uses. PyTorch leaves that slot out of pickles and deep
copies, so a saved or copied model is the plain one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, TypeAlias

import torch
from torch import nn
from torch._C._dynamo import eval_frame

Forward: TypeAlias = Callable[..., Any]

SLOT = "_compiled_call_impl"
# On a wrapper in a module's `forward`: the attribute that it took the place of, or None.
REPLACES = "replaces"
# On a recipe's call: the one that the module had before, so that a second recipe replaces it.
UNTUNED = "untuned_call"


def autocast_dtype(kind: str) -> torch.dtype | None:
    """What a call on that kind of device would be cast to now."""
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def get_call(model: nn.Module) -> Forward:
    return vars(model).get(SLOT) or model._call_impl


def set_call(model: nn.Module, call: Forward | None) -> None:
    vars(model)[SLOT] = call
    if call is None:  # TorchScript fails on the slot even when it is empty
        del vars(model)[SLOT]


def untune_parts(model: nn.Module) -> None:
    """Take from its submodules the calls that a recipe gave them."""
    for part in list(model.modules())[1:]:
        if untuned := getattr(vars(part).get(SLOT), UNTUNED, None):
            set_call(part, None if untuned == part._call_impl else untuned)


def without_wrappers(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, changed in place to be fit for a copy or a pickle."""
    state.pop(SLOT, None)
    if hasattr(wrapper := state.get("forward"), REPLACES):
        del state["forward"]
        if own := getattr(wrapper, REPLACES):
            state["forward"] = own
    return state


def is_compiled(call: object) -> bool:
    return hasattr(call, "_torchdynamo_orig_callable")


def is_compiled_module(module: nn.Module) -> bool:
    calls = (get_call(module), getattr(module, "forward", None))
    return any(map(is_compiled, calls)) or hasattr(module, "_orig_mod")


def never_compile(code: CodeType) -> None:
    """Dynamo's `skip_code`, without the second or two that importing Dynamo takes."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(code, strategy)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than run its `forward`."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    everywhere = nn.modules.module
    return any(
        getattr(module, f"_{kind}") or getattr(everywhere, f"_global_{kind}") for kind in kinds
    )


@contextmanager
def calling(model: nn.Module, call: Forward | None) -> Iterator[None]:
    """Within the block `model(...)` runs `call`, or the model's own code for None."""
    before = vars(model).get(SLOT)
    set_call(model, call)
    try:
        yield
    finally:
        set_call(model, before)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module has its own flag back."""
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in flags:
            module.training = training


@contextmanager
def rehearsing(model: nn.Module) -> Iterator[None]:
    """Run the model's own code, as tracers do, leaving its buffers and the RNG as they were."""
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    gpus = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    grad = torch.is_grad_enabled()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            torch.random.fork_rng(gpus),
            calling(model, None),
        ):
            yield
    finally:
        for module, name, buffer, saved in buffers:
            buffer.data.copy_(saved)
            module._buffers[name] = buffer
