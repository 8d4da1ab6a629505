"""FastSwish: the function and the module, and which route a call takes."""

from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function_unary

from hotlap.errors import unknown
from hotlap.nn import formula, kernels

FORMS = ("fused", "custom", "autograd")


def fastswish(x: torch.Tensor, inplace: bool = False, form: str = "fused") -> torch.Tensor:
    """`x` above 3, `x(13x + 42)/81` from −3 to 3, and `−1/x²` below −3.

    The forms give the same values. "fused" is one kernel each way. "custom" is standard operators
    with a hand-written backward, and "autograd" leaves the backward to autograd.
    """
    if not torch.jit.is_scripting():  # TorchScript doesn't compile this block
        if has_torch_function_unary(x):  # like F.relu, one call to torch.fx and to subclasses
            return handle_torch_function(fastswish, (x,), x, inplace=inplace, form=form)
        if _check_form(form) != "autograd" and not _is_captured():
            return _fused(x, inplace) if form == "fused" else _custom(x, inplace)
    return x.copy_(formula.value(x.clone())) if inplace else formula.value(x)


class FastSwish(nn.Module):
    """A HardSwish whose gradient doesn't die below −3. See `fastswish`."""

    __constants__ = ("inplace", "form")

    def __init__(self, inplace: bool = False, form: str = "fused") -> None:
        super().__init__()
        self.inplace, self.form = inplace, _check_form(form)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return fastswish(x, self.inplace, self.form)

    def extra_repr(self) -> str:
        return f"inplace={self.inplace}, form={self.form!r}"


class FastSwishCustom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return formula.value(x)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        return formula.gradient(ctx.saved_tensors[0], upstream)


class FastSwishFused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, copy: torch.Tensor | None) -> torch.Tensor:
        """Given a copy of `x` to save, it overwrites `x`."""
        if copy is None:
            ctx.save_for_backward(x)
            return kernels.value(x)
        ctx.save_for_backward(copy)
        ctx.mark_dirty(x)
        return kernels.write_value(copy, x)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Grad mode is on under create_graph, when the gradient must be differentiable itself.
        recorded = torch.is_grad_enabled() or _is_captured()
        gradient = formula.gradient if recorded else kernels.gradient
        return gradient(ctx.saved_tensors[0], upstream), None


def _fused(x: torch.Tensor, inplace: bool) -> torch.Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return FastSwishFused.apply(x, x.clone() if inplace else None)
    return kernels.write_value(x, x) if inplace else kernels.value(x)


def _custom(x: torch.Tensor, inplace: bool) -> torch.Tensor:
    return x.copy_(FastSwishCustom.apply(x.clone())) if inplace else FastSwishCustom.apply(x)


def _is_captured() -> bool:
    """Compilers, exporters and transforms get standard operators, which they can fuse and save."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _check_form(form: str) -> str:
    if form not in FORMS:
        raise unknown("form of FastSwish:", form, FORMS)
    return form
