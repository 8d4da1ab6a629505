"""How far tensors are from those that were expected."""

import math

import torch

# The relative error that an approximate setting may cause in the outputs.
OUTPUT_BOUND = 0.05
# Where the metric or the loss is the judge, this only catches what they might be blind to.
LOOSE_OUTPUT_BOUND = 0.30
_MASK_VALUE = -1e4


def distance(ours: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference. Infinite unless NaN and infinities are in the same places."""
    if ours.shape != expected.shape:
        return math.inf
    dtype = torch.promote_types(torch.promote_types(ours.dtype, expected.dtype), torch.float32)
    ours, expected = ours.to("cpu", dtype), expected.to(dtype)
    difference = ours - expected
    if not math.isfinite(float(difference.norm())):
        agree = (ours == expected) | (ours.isnan() & expected.isnan())
        difference = difference.masked_fill(agree, 0)
    result = float(difference.norm())
    return result if math.isfinite(result) else math.inf


def size(tensor: torch.Tensor) -> float:
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return float(tensor.nan_to_num(0, 0, 0).norm())


def output_error(ours: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative error among a step's outputs."""
    if len(ours) != len(expected):
        return math.inf
    pairs = map(_without_masked, ours, expected)
    return max((distance(a, b) / max(size(b), 1e-12) for a, b in pairs), default=0.0)


def _without_masked(
    ours: torch.Tensor, expected: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits masked with -1e9 would dwarf the rest, so zero them where both sides have them."""
    if ours.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return ours, expected
    lowest = expected.min()
    masked = (expected == lowest) & (lowest <= _MASK_VALUE) & (ours.cpu() <= _MASK_VALUE / 2)
    return ours.cpu().masked_fill(masked, 0), expected.masked_fill(masked, 0)
