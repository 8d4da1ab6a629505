"""Keeping gradients contiguous where a knob's kernels would give them other strides.

Autograd sees to that for `.grad`, but not for hooks or for what `torch.autograd.grad` returns, on
which the job's own `.view(-1)` would then fail.
"""

from collections.abc import Iterable

import torch
from torch.utils.hooks import unserializable_hook


def keep_gradients_contiguous(values: Iterable[object], frozen_too: bool = False) -> None:
    """Those of the contiguous 4-D tensors among `values`. A frozen weight may thaw later."""
    if torch._C._are_functorch_transforms_active():
        return
    for tensor in values:
        if isinstance(tensor, torch.Tensor) and tensor.ndim == 4 and tensor.layout == torch.strided:
            may_thaw = frozen_too and tensor.is_floating_point() and not tensor.is_inference()
            if (tensor.requires_grad or may_thaw) and tensor.is_contiguous():
                _hook_first(tensor)


@unserializable_hook
def contiguous_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None or gradient.is_sparse else gradient.contiguous()


def _hook_first(tensor: torch.Tensor) -> None:
    earlier = dict(tensor._backward_hooks or {})
    if contiguous_gradient in earlier.values():
        return
    learns = tensor.requires_grad
    tensor.requires_grad_().register_hook(contiguous_gradient)
    tensor.requires_grad_(learns)
    hooks = tensor._backward_hooks
    assert hooks is not None
    for key in earlier:
        hooks[key] = hooks.pop(key)
