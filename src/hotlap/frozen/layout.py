"""Which sample each element of a tensor belongs to.

That is a property of memory: with a *period* p, element k of a storage belongs to sample
`k // p % count`. So every view, however it was made, is understood from its strides alone.
"""

from typing import NamedTuple

import torch

from hotlap.pytorch.aliases import is_dense

# `Tensor.untyped_storage` itself is watched while a model runs.
storage_of = torch._C.TensorBase.untyped_storage


class Axis(NamedTuple):
    """Index i of dimension `dim` belongs to sample `i // inner % count`."""

    dim: int
    inner: int


def axis_of(view: torch.Tensor, period: int, count: int) -> Axis | None:
    """None if the view picks some samples, reorders them or spreads them over dimensions."""
    if not period:
        return None
    span, found = period * count, None
    reach = int(view.storage_offset()) % span
    for dim, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if size == 1 or stride % span == 0:
            continue
        if found is None and period % stride == 0 and size * stride % span == 0:
            found = Axis(dim, period // stride)
        else:
            reach += (size - 1) * stride
    return found if found and view.numel() and reach < view.stride(found.dim) else None


def period_of(result: torch.Tensor, axis: Axis, count: int) -> int:
    """Of a new tensor's storage, or 0 if it can't be cut into samples."""
    fits = axis.dim < result.ndim and result.shape[axis.dim] % (axis.inner * count) == 0
    is_whole = is_dense(result) and result.nbytes == storage_of(result).nbytes()
    return result.stride(axis.dim) * axis.inner if fits and is_whole else 0


def outline(view: torch.Tensor, axis: Axis, count: int) -> object:
    """Which of one sample's elements it shows, and where: the same in a batch of any size."""
    span = view.stride(axis.dim) * axis.inner * count
    steps = [
        divmod(stride, span) if size > 1 else None
        for size, stride in zip(view.shape, view.stride(), strict=True)
    ]
    offset = divmod(int(view.storage_offset()), span)
    return sample_shape(view, axis, count), tuple(steps), offset


def sample_shape(tensor: torch.Tensor, axis: Axis, count: int) -> object:
    shape = list(tensor.shape)
    shape[axis.dim] //= count
    return tuple(shape), axis, tensor.dtype


def by_sample(tensor: torch.Tensor, axis: Axis, count: int) -> torch.Tensor:
    """With the samples first."""
    if tensor.ndim == 4 and axis == (0, 1) and tensor.stride(1) == 1:
        tensor = tensor.permute(0, 2, 3, 1)  # spares a copy; a plan's key has this order too
    return tensor.unflatten(axis.dim, (-1, count, axis.inner)).movedim(axis.dim + 1, 0)


def elements(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """All of a storage, as a tensor whose edits autograd doesn't hear of."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
