"""What a batch is: its inputs, its target and its number of samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hotlap.errors import Unavailable
from hotlap.pytorch.tensors import map_tensors, tensors_in

LABELS = "labels"


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def split(batch: Any) -> tuple[Call, Any]:
    """The model's arguments, and the target if there is one."""
    if isinstance(batch, Mapping):
        return Call((), dict(batch)), batch.get(LABELS)
    if not isinstance(batch, tuple | list):
        return Call((batch,), {}), None
    if len(batch) > 2:
        return Call(tuple(batch[:-1]), {}), batch[-1]
    inputs, target = batch[0], batch[1] if len(batch) == 2 else None
    if isinstance(inputs, Mapping):
        return Call((), dict(inputs)), target
    # A DataLoader turns tuples into lists, so both stand for positional arguments.
    return Call(tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}), target


def count_samples(batch: Any) -> int:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, target = batch
        # Sequence models may put the batch second; the target then tells which it is.
        if isinstance(inputs, torch.Tensor) and isinstance(target, torch.Tensor) and target.ndim:
            size = target.shape[0]
            if size in inputs.shape[:2]:
                return size
    return next((tensor.shape[0] for tensor in tensors_in(batch) if tensor.ndim), 1)


def sample_counter(first: Any, size: int) -> Callable[[Any], int]:
    """How to count batches like `first`, which a loader made from `size` samples."""

    def second_axis(batch: Any) -> int:  # time comes first
        return next((tensor.shape[1] for tensor in tensors_in(batch) if tensor.ndim > 1), 1)

    def listed(batch: Any) -> int:  # images of different sizes, say
        inputs = batch[0] if isinstance(batch, tuple | list) else None
        return len(inputs) if isinstance(inputs, tuple | list) else 1

    fitting = (way for way in (count_samples, second_axis, listed) if way(first) == size)
    return next(fitting, count_samples if any(True for _ in tensors_in(first)) else lambda _: size)


def to_device(batch: Any, device: torch.device, non_blocking: bool = False) -> Any:
    if hasattr(batch, "to") and not isinstance(batch, torch.Tensor):
        return batch.to(device)
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), batch)


def pieces(batch: Any, size: int) -> Iterator[Any]:
    """`batch` in consecutive parts of at most `size` samples."""
    count = count_samples(batch)
    for start in range(0, count, size):
        yield _take(batch, count, slice(start, start + size))


def repeated(batch: Any, size: int) -> Any:
    """`batch` cut or repeated to `size` samples."""
    count = count_samples(batch)
    return _take(batch, count, torch.arange(size) % count)


def joined(batches: Sequence[Any]) -> Any:
    """One batch with the samples of all."""
    count = count_samples(batches[0])
    columns = zip(*map(tensors_in, batches), strict=True)

    def join(first: torch.Tensor) -> torch.Tensor:
        column = next(columns)
        return torch.cat(column) if first.shape[:1] == (count,) else first

    try:
        return map_tensors(join, batches[0])
    except (RuntimeError, ValueError):
        raise Unavailable("the batches differ in shape, so they can't be regrouped") from None


def _take(batch: Any, count: int, rows: slice | torch.Tensor) -> Any:
    return map_tensors(lambda t: t[rows] if t.shape[:1] == (count,) else t, batch)
