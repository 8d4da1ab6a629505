"""What a trace fixes without saying so: branches on values and on sizes, and loops over sizes."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from hotlap.engines.shapes import Axes, Tensors, opened
from hotlap.engines.size_bounds import bounds_of, size_name, why_outside
from hotlap.errors import HotlapError
from hotlap.pytorch.closeness import OUTPUT_BOUND, least_exact_bound, output_error, rounding_bound
from hotlap.pytorch.tensors import snapshot

_READS_VALUES = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")
# At another size a trace may be this many times as far from the model as at its own.
_MARGIN = 10
_GUARDS_AT_SIZE_ONE = "torch.fx.experimental._config.backed_size_oblivious"


class _RefuseReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS_VALUES:
            raise HotlapError(
                f"the model reads a tensor's value into Python ({func.__name__}), "
                "which a trace would fix at its first value"
            )
        return func(*args, **(kwargs or {}))


def refuse_value_reads(model: Callable[..., Any], tensors: Tensors) -> None:
    # Libraries skip their shortcuts on values when they are told that they are being traced.
    with mock.patch("torch.jit.is_tracing", lambda: True), _RefuseReads():
        model(*tensors)


def trace_holds(
    traced: Callable[..., Any], model: Callable[..., Any], tensors: Tensors, known: float = 0.0
) -> bool:
    """Whether the trace still does what the model does, on inputs of other sizes.

    `known` is its error at the sizes that it was made for.
    """
    try:
        ours, expected = _both(traced, model, tensors)
    except Exception:
        return False
    device = tensors[0].device if tensors else torch.device("cpu")
    autocast = OUTPUT_BOUND if torch.is_autocast_enabled(device.type) else 0.0
    allowed = max(rounding_bound(device), least_exact_bound(expected), autocast)
    return output_error(ours, expected) <= max(allowed, min(_MARGIN * known, 2 * OUTPUT_BOUND))


def _both(
    traced: Callable[..., Any], model: Callable[..., Any], tensors: Tensors
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    with torch.no_grad():
        with torch.random.fork_rng(sorted({t.device.index for t in tensors if t.is_cuda})):
            ours = snapshot(traced(*map(torch.clone, tensors)))
        return list(ours), list(snapshot(model(*map(torch.clone, tensors))))


def safe_shapes(
    traced: Callable[..., Any],
    model: Callable[..., Any],
    tensors: Tensors,
    axes: Axes,
    bounds: Sequence[str],
) -> list[list[int | None]]:
    """Each input's shape, with None for a size at which the trace is seen to hold when doubled.

    Where doubling breaks one of the `bounds`, those say which sizes it is right for.
    """
    shapes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
    ranges = [bound for bound in bounds if "==" not in bound]
    known = output_error(*_both(traced, model, tensors))  # under autocast it has its casts in it
    for dim in {dim for dims in axes for dim in dims}:
        varied: Sequence[bool] = [dim in dims for dims in axes]
        # Reversed, so that the second half is no copy that a model could ignore unnoticed.
        doubled = [
            torch.cat([t, t.flip(list(range(t.ndim)))], dim) if vary else t
            for t, vary in zip(tensors, varied, strict=True)
        ]
        if why_outside(ranges, doubled) or trace_holds(traced, model, doubled, known):
            for shape, vary in zip(shapes, varied, strict=True):
                if vary:
                    shape[dim] = None
    return shapes


def branch_bounds(model: torch.nn.Module, tensors: Tensors, axes: Axes) -> list[str]:
    """The model's own conditions on sizes. A trace doesn't note them, but torch.export does."""
    examples, dynamic_shapes = opened(tensors, axes)
    try:
        with warnings.catch_warnings(action="ignore"), mock.patch(_GUARDS_AT_SIZE_ONE, True):
            program = torch.export.export(model, tuple(examples), dynamic_shapes=dynamic_shapes)
    except Exception:  # then only `safe_shapes` and the sweep vouch for other sizes
        return []
    bounds = bounds_of(program, models_own=True)
    if why_outside(bounds, tensors):  # the trace took the branch for a size of 1
        sizes = ((i, dim, tensors[i].shape[dim]) for i, dims in enumerate(axes) for dim in dims)
        return [f"{size_name(index, dim)} == {size}" for index, dim, size in sizes]
    return bounds


def bounds_at_size_one(
    converted: Callable[..., Any], model: Callable[..., Any], tensors: Tensors, axes: Axes
) -> list[str]:
    """torch.export takes every open size to be 2 or more, so a branch on 1 leaves no guard."""
    bounds, known = [], output_error(*_both(converted, model, tensors))
    for dim in sorted({dim for dims in axes for dim in dims}):
        varied = [index for index, dims in enumerate(axes) if dim in dims]
        cut = [t.narrow(dim, 0, 1) if i in varied else t for i, t in enumerate(tensors)]
        with suppress(Exception):  # then one of the two refuses this size by itself
            _both(converted, model, cut)
            if not trace_holds(converted, model, cut, known):
                bounds.append(f"{size_name(varied[0], dim)} >= 2")
    return bounds
