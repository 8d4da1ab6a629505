"""Keeping gradients contiguous where a knob's kernels would give them other strides.

Autograd sees to that for `.grad`, but not for hooks or for what `torch.autograd.grad` returns, on
which the job's own `.view(-1)` would then fail.
"""

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook


def keep_gradients_contiguous(model: nn.Module) -> None:
    """Those of its 4-D weights, also of the frozen ones, which may thaw."""
    for weight in model.parameters():
        can_learn = weight.is_floating_point() and weight.is_leaf and not weight.is_inference()
        if can_learn and weight.ndim == 4 and weight.is_contiguous():
            _hook_first(weight)


@unserializable_hook
def contiguous_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None or gradient.is_sparse else gradient.contiguous()


def _hook_first(weight: torch.Tensor) -> None:
    earlier = dict(weight._backward_hooks or {})
    if contiguous_gradient in earlier.values():
        return
    learns = weight.requires_grad
    weight.requires_grad_().register_hook(contiguous_gradient)
    weight.requires_grad_(learns)
    hooks = weight._backward_hooks
    assert hooks is not None
    for key in earlier:
        hooks[key] = hooks.pop(key)
