"""The error of each channel or sample of a tensor, on the scale that suits it.

That is its own size, unless it is small only by chance: a logit near zero, or a ReLU that hardly
fires, carries the rounding of its neighbours. Its peers are the slices that vary about as much as
it does, and it is judged on their size where that is larger.
"""

import math

import torch

# Peers' spreads are within this factor, or within what chance gives once in `_RARE` tensors.
_PEER_FACTOR = 4.0
_RARE = 1e3
# A slice needs this many values to show that it holds probabilities.
_ENOUGH_VALUES = 8


def slice_errors(
    difference: torch.Tensor, expected: torch.Tensor, dim: int, eps: float
) -> torch.Tensor:
    """One relative error for each index in `dim`. `eps` is that of the type it was computed in."""
    others = [other for other in range(expected.ndim + 1) if other != dim]
    difference, expected = difference[..., None], expected[..., None]  # so that there are others
    root = math.sqrt(expected.numel() / expected.shape[dim])
    whole = max(float(expected.norm()) / math.sqrt(expected.numel()), 1e-12)
    # Whatever is left of a cancellation has the rounding of what cancelled.
    gaps = torch.linalg.vector_norm(difference, dim=others) / root - min(16 * eps, 1e-5) * whole
    gaps = gaps.clamp(min=0).cpu().double()
    if not gaps.any():
        return gaps
    # There is one number for each slice now, and sums of them need double precision.
    sizes, spreads, shown, low, high = (
        each.cpu().double()
        for each in (
            torch.linalg.vector_norm(expected, dim=others) / root,
            expected.std(others, correction=0),
            (expected != 0).sum(others),
            expected.amin(others),
            expected.amax(others),
        )
    )
    squares = sizes.square()
    scales = _size_of_peers(squares, spreads, shown)
    probabilities = (low >= 0) & (high <= 1) & (shown >= _ENOUGH_VALUES)
    if probabilities.any():  # a rare class's may double, and mean no more than before
        together = math.sqrt(float(squares[probabilities].mean()))
        scales = torch.where(probabilities, scales.clamp(together, 1), scales)
    is_zero = sizes <= min(100 * eps, 1e-3) * whole  # but for rounding
    return gaps / torch.maximum(scales, sizes).masked_fill(is_zero, whole).clamp(min=1e-12)


def _size_of_peers(
    squares: torch.Tensor, spreads: torch.Tensor, shown: torch.Tensor
) -> torch.Tensor:
    """The root mean square of each slice's peers, itself among them."""
    by_chance = (_RARE * len(squares)) ** (1 / (shown - 1).clamp(min=1))
    factor = by_chance.clamp(min=_PEER_FACTOR)
    ordered, order = spreads.sort()
    sums = torch.nn.functional.pad(squares[order].cumsum(0), (1, 0))
    first = torch.searchsorted(ordered, spreads / factor)
    end = torch.searchsorted(ordered, spreads * factor, right=True)
    return ((sums[end] - sums[first]) / (end - first)).sqrt()
