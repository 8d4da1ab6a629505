"""Giving tensors to their device's kernel, or to standard operators where none can take them."""

import importlib
import warnings
from collections.abc import Callable

import torch

from hotlap.errors import one_line
from hotlap.nn import formula

Launch = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor], None]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# None where the kernel could not be built.
_launchers: dict[tuple[torch.device, torch.dtype], Launch | None] = {}


def value(x: torch.Tensor) -> torch.Tensor:
    if (launch := _launcher(x)) is None:
        return formula.value(x)
    out = torch.empty_like(x)
    launch(_laid_out_as(out, x), None, out)
    return out


def write_value(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`out.copy_(value(x))`, in one pass where it can be. `out` may be `x`."""
    launch = _launcher(x)
    is_dense = out.is_contiguous() or out.is_contiguous(memory_format=torch.channels_last)
    if launch is None or not (is_dense and _is_plain(out) and x.stride() == out.stride()):
        return out.copy_(value(x))
    launch(x, None, out)
    torch.autograd.graph.increment_version(out)  # so that autograd sees the overwrite
    return out


def gradient(x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    launch = _launcher(x)
    if launch is None or not _is_plain(upstream) or upstream.dtype != x.dtype:
        return formula.gradient(x, upstream)
    out = torch.empty_like(x)
    if x.stride() != out.stride():
        x = torch.empty_like(out).copy_(x)
    launch(x, _laid_out_as(out, upstream), out)
    return out


def has_kernel(device: torch.device) -> bool:
    return _launcher(torch.empty(1, device=device, dtype=torch.float32)) is not None


def _laid_out_as(out: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Kernels walk memory in order, and can work in place, so `out` serves as the buffer."""
    return tensor if tensor.stride() == out.stride() else out.copy_(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are simply what lies at its address."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.data_ptr() != 0
    )


def _launcher(x: torch.Tensor) -> Launch | None:
    # A dispatch mode may be recording operators, and would not see a kernel.
    if torch._C._len_torch_dispatch_stack() or not _is_plain(x):
        return None
    key = (x.device, x.dtype)
    if key not in _launchers:
        _launchers[key] = _build(*key)
    return _launchers[key]


def _build(device: torch.device, dtype: torch.dtype) -> Launch | None:
    if device.type not in ("cpu", "cuda") or dtype not in _DTYPES:
        return None
    probe = torch.zeros(16, device=device, dtype=dtype)
    try:
        launch: Launch = importlib.import_module(f"hotlap.nn.{device.type}").launch
        launch(probe, None, probe)
        launch(probe, probe, probe)
    except Exception as error:  # Triton has no one exception for a missing compiler or an old GPU
        message = f"FastSwish runs slower on {device.type}, without its kernel: {one_line(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    return launch
