"""Exporting with the batch size, and any other size that varies, left open."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import torch

from hotlap.engines.signature import WrongCall
from hotlap.engines.size_bounds import why_outside

Tensors: TypeAlias = Sequence[torch.Tensor]
Axes: TypeAlias = tuple[tuple[int, ...], ...]  # for each input, the dimensions to leave open

T = TypeVar("T")


def open_axes(shapes: Sequence[Sequence[torch.Size]]) -> Axes:
    """The first dimension of each input, and those that differ between these calls."""
    return tuple(
        tuple(d for d, sizes in enumerate(zip(*seen, strict=False)) if d == 0 or len({*sizes}) > 1)
        for seen in zip(*shapes, strict=True)
    )


def fits(shapes: Iterable[Sequence[object]], tensors: Tensors) -> bool:
    """Whether the tensors have these shapes, in which anything but a number is any size."""
    return all(
        len(shape) == tensor.ndim
        and all(
            not isinstance(fixed, int) or fixed == size
            for fixed, size in zip(shape, tensor.shape, strict=True)
        )
        for shape, tensor in zip(shapes, tensors, strict=True)
    )


def require_fit(shapes: Iterable[Sequence[object]], tensors: Tensors) -> None:
    if not fits(shapes, tensors):
        given = _listed(tensor.shape for tensor in tensors)
        raise WrongCall(f"the model was exported for shapes {_listed(shapes)}, not {given}")


def _listed(shapes: Iterable[Sequence[object]]) -> str:
    sizes = ((str(size) if isinstance(size, int) else "any" for size in each) for each in shapes)
    return " and ".join(f"[{', '.join(each)}]" for each in sizes)


def opened(tensors: Tensors, axes: Axes) -> tuple[Tensors, Any]:
    """The examples and the `dynamic_shapes` for torch.export."""
    examples = []
    for tensor, dims in zip(tensors, axes, strict=True):
        for dim in dims:
            if tensor.shape[dim] == 1:  # torch.export would take a size of 1 for a constant
                tensor = torch.cat([tensor, tensor], dim)
        examples.append(tensor.contiguous())
    shapes = tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in axes)
    return tuple(examples), (shapes,)


def export_open(
    export: Callable[[Tensors, Any], tuple[T, list[str]]], tensors: Tensors, axes: Axes
) -> tuple[T, list[str]]:
    """Call `export(examples, dynamic_shapes)`, with fixed shapes if open ones don't work.

    It returns the program, and the bounds on its sizes.
    """
    examples, dynamic_shapes = opened(tensors, axes)
    with suppress(Exception):
        program, bounds = export(examples, dynamic_shapes)
        if not why_outside(bounds, tensors):  # a size of 1 may take another branch than 2
            return program, bounds
    return export(tuple(tensors), None)
