"""FastSwish and its derivative in standard operators, which every tracer and device can run."""

import torch


def value(x: torch.Tensor) -> torch.Tensor:
    wide = _widened(x)
    # Each branch sees only its own range: an inf in a branch that is not taken would still turn
    # the gradient into NaN.
    middle = wide.clamp(-4.0, 4.0)
    inverse = wide.clamp(max=-2.0).reciprocal()
    below = torch.where(wide < -3.0, -inverse * inverse, middle * (13.0 * middle + 42.0) / 81.0)
    return torch.where(wide > 3.0, wide, below).to(x.dtype)


def gradient(x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    wide = _widened(x)
    inverse = wide.clamp(max=-2.0).reciprocal()
    below = torch.where(wide < -3.0, 2.0 * inverse * inverse * inverse, (26.0 * wide + 42.0) / 81.0)
    return (torch.where(wide > 3.0, 1.0, below) * upstream).to(x.dtype)


def _widened(x: torch.Tensor) -> torch.Tensor:
    """Half precision is rounded once, at the end, as in the kernels."""
    if not x.is_floating_point():
        raise TypeError("FastSwish takes a floating-point tensor")
    return x if x.dtype == torch.float64 else x.float()
