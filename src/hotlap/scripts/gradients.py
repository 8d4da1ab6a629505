"""Arithmetic on the gradients of many leaves at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def multiply(leaves: Iterable[Tensor], factor: Tensor) -> None:
    for values in _grouped(leaves):
        torch._foreach_mul_(values, factor.to(values[0].device))


@torch.no_grad()
def unscale(leaves: Iterable[Tensor], scale: Tensor) -> None:
    """Infinities become NaN, which unlike them is still there after clipping by value."""
    for values in _grouped(leaves):
        torch._foreach_mul_(values, scale.reciprocal().to(values[0].device))
        torch._foreach_add_(values, values, alpha=0)


def through_hook(hook: Callable[[Tensor], Any], gradient: Tensor, scale: Tensor) -> Tensor:
    """The scaled gradient after `hook` has seen, and perhaps changed, the true one."""
    scale = scale.to(gradient.device)
    true = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale
    true = true + 0 * true
    changed = hook(true)
    result: Tensor = (true if changed is None else changed) * scale
    return result.to(gradient.dtype)


@torch.no_grad()
def are_finite(leaves: Iterable[Tensor]) -> bool:
    """It waits for the device, if there are any gradients."""
    norms = [torch.stack(torch._foreach_norm(values)) for values in _grouped(leaves)]
    return all(bool(each.isfinite().all()) for each in norms)


@torch.no_grad()
def clear(leaves: Iterable[Tensor]) -> None:
    for values in _grouped(leaves):
        torch._foreach_zero_(values)


def clear_overflowed(leaves: list[Tensor]) -> None:
    if not are_finite(leaves):
        clear(leaves)


def _grouped(leaves: Iterable[Tensor]) -> list[list[Tensor]]:
    """The gradients' numbers, by device and dtype. Two leaves may share theirs."""
    groups: defaultdict[object, dict[object, Tensor]] = defaultdict(dict)
    for leaf in leaves:
        if (values := leaf.grad) is None:
            continue
        if values.layout != torch.strided:
            values = values._values() if values.is_sparse else values.values()
        groups[values.device, values.dtype][values.data_ptr(), values.numel()] = values
    return [list(group.values()) for group in groups.values()]
