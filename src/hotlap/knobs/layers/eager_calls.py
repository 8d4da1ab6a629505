"""Telling when a call can go to a kernel that only eager PyTorch on the CPU knows about."""

from typing import Any

import torch


def is_eager() -> bool:
    """Nothing traces or transforms the operators, which would miss work done outside them."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )
