"""What a trace fixes without saying so: branches on values, and loops over sizes."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from hotlap.engines.shapes import Axes, Tensors
from hotlap.errors import HotlapError

_READS_VALUES = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")
# Far above any rounding, and far below what a skipped loop or branch does.
_SAME = 0.05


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


def trace_holds(traced: Callable[..., Any], model: Callable[..., Any], tensors: Tensors) -> bool:
    """Whether the trace still does what the model does, on inputs of other sizes."""
    try:
        with torch.no_grad():
            with torch.random.fork_rng(sorted({t.device.index for t in tensors if t.is_cuda})):
                ours = traced(*tensors)
            pairs = list(zip(ours, model(*tensors), strict=True))
    except Exception:
        return False
    return all(
        a.shape == b.shape and not (a.float() - b.float()).norm() > _SAME * b.float().norm()
        for a, b in pairs
    )


def safe_shapes(
    traced: Callable[..., Any], model: Callable[..., Any], tensors: Tensors, axes: Axes
) -> list[list[int | None]]:
    """Each input's shape, with None for a size at which the trace is seen to hold when doubled."""
    shapes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
    for dim in {dim for dims in axes for dim in dims}:
        varied: Sequence[bool] = [dim in dims for dims in axes]
        # Reversed, so that the second half is no copy that a model could ignore unnoticed.
        doubled = [
            torch.cat([t, t.flip(list(range(t.ndim)))], dim) if vary else t
            for t, vary in zip(tensors, varied, strict=True)
        ]
        if trace_holds(traced, model, doubled):
            for shape, vary in zip(shapes, varied, strict=True):
                if vary:
                    shape[dim] = None
    return shapes
