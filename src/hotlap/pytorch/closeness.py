"""How far tensors are from those that were expected.

One norm over an output lets large columns hide the ruin of small ones, and many right samples a
wrong one. So an output is judged as a whole, by its worst channel, by its worst sample, and by the
classes that it picks.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hotlap.pytorch.slices import slice_errors

# The relative error that an approximate setting may cause in the outputs.
OUTPUT_BOUND = 0.05
# Where the metric or the loss is the judge, this only catches what they might be blind to.
LOOSE_OUTPUT_BOUND = 0.30
_MASK_VALUE = -1e4
_ONLY_OUTPUT = "the output"
# Of an exact conversion. On CUDA, PyTorch's own convolutions round to TF32.
_ROUNDING = {"cpu": 1e-3, "cuda": 1e-2}
# Any other token is more than rounding. A label map has ties among its many pixels.
_ANOTHER_TOKEN = 0.04
# With fewer values, a share or a spread is chance.
_ENOUGH_VALUES = 16
# A class leads clearly by the scores' spread, and by more than half precision can't resolve.
_CLEAR_LEAD_OF_SIZE = 0.02


class Gap(NamedTuple):
    """The worst difference among some outputs."""

    # What a bound is held against: a channel's or a sample's error is divided by `slack`.
    error: float
    # Which output, channel or sample is off, and how far.
    what: str = ""
    slack: float = 1
    is_of_a_sample: bool = False

    def described(self, allowed: float) -> str:
        if math.isinf(self.error):
            return self.what
        return f"{self.what} (allowed: {percent(allowed * self.slack)})"


def distance(ours: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference. Infinite unless NaN and infinities are in the same places."""
    if ours.shape != expected.shape:
        return math.inf
    dtype = torch.promote_types(torch.promote_types(ours.dtype, expected.dtype), torch.float32)
    ours, expected = ours.to("cpu", dtype), expected.to(dtype)
    difference = ours - expected
    if not math.isfinite(result := float(difference.norm())):
        agree = (ours == expected) | (ours.isnan() & expected.isnan())
        result = float(difference.masked_fill(agree, 0).norm())
    return result if math.isfinite(result) else math.inf


def size(tensor: torch.Tensor) -> float:
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return float(tensor.nan_to_num(0, 0, 0).norm())


def rounding_bound(device: torch.device) -> float:
    """The error that another engine may have in fp32, where the model's own isn't known."""
    return _ROUNDING.get(device.type, _ROUNDING["cuda"])


def least_exact_bound(outputs: Sequence[torch.Tensor]) -> float:
    """What the outputs' own precision allows."""
    eps = max((torch.finfo(t.dtype).eps for t in outputs if t.is_floating_point()), default=0.0)
    return math.sqrt(eps) / 3


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def output_error(ours: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest relative error among a step's outputs."""
    return worst_gap(ours, expected).error


def worst_gap(
    ours: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], by_sample: bool = True
) -> Gap:
    if [t.shape for t in ours] != [t.shape for t in expected]:
        return Gap(math.inf, "the outputs have other shapes")
    gaps = (
        gap
        for index, (a, b) in enumerate(zip(ours, expected, strict=True))
        if b.numel()
        for gap in _gaps(a, b, f"output {index}" if len(ours) > 1 else _ONLY_OUTPUT)
        if by_sample or not gap.is_of_a_sample
    )
    return max(gaps, key=lambda gap: gap.error, default=Gap(0.0))


def pooled(calls: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor] | None:
    """The outputs of several calls as those of one, if only their first dimensions differ.

    A few samples can't show that a channel is small by nature, and many can.
    """
    layouts = {tuple(t.shape[1:] for t in outputs) for outputs in calls}
    if len(layouts) != 1:
        return None
    return [torch.cat(torch.atleast_1d(column)) for column in zip(*calls, strict=True)]


def _gaps(ours: torch.Tensor, expected: torch.Tensor, name: str) -> Iterator[Gap]:
    ours, expected = (t.detach().to_dense().to(expected.device) for t in (ours, expected))
    if torch.equal(ours, expected):
        return
    # Bytes are pixels, and other whole numbers are labels: a near miss is another token.
    if not (expected.is_floating_point() or expected.is_complex() or expected.dtype == torch.uint8):
        yield from _unequal(ours != expected, name)
        return
    eps = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
    ours, expected = _without_masked(*_as_floats(ours, expected))
    if not math.isfinite(float((ours - expected).norm() + expected.norm())):
        agree = (ours == expected) | (ours.isnan() & expected.isnan())
        if strays := int((~agree & ~(ours.isfinite() & expected.isfinite())).sum()):
            share = percent(strays / ours.numel())
            yield Gap(math.inf, f"{share} of {name} is NaN or infinite on one side only")
            return
        ours, expected = ours.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
        largest = torch.maximum(ours.abs().max(), expected.abs().max()).clamp(min=1)
        if largest > 1e15:  # the squares would overflow
            ours, expected = ours / largest, expected / largest
    difference = ours - expected
    whole = float(difference.norm()) / max(float(expected.norm()), 1e-12)
    subject = "outputs differ" if name == _ONLY_OUTPUT else f"{name} differs"
    yield Gap(whole, f"{subject} by {percent(whole)}")
    for dim in {0, 1, expected.ndim - 1}.intersection(range(expected.ndim)):
        if expected.shape[dim] > 1:
            errors = slice_errors(difference, expected, dim, eps)
            error, index = float(errors.max()), int(errors.argmax())
            what = f"{_place(index, dim, expected.ndim)} of {name} is off by {percent(error)}"
            if dim == 0 and expected.ndim == 2 and expected.shape[1] >= _ENOUGH_VALUES:
                cosine = torch.cosine_similarity(ours[index], expected[index], 0)
                what += f", at a cosine of {float(cosine):.4f}"
            slack = _slack(expected.numel() // expected.shape[dim])
            yield Gap(error / slack, what, slack, dim == 0)
    if expected.ndim > 1 and expected.numel() >= _ENOUGH_VALUES:
        yield from _other_classes(ours, expected, difference, name)


def _slack(values: int) -> float:
    """The worst of many slices strays further than all together, the more the smaller they are."""
    return 2 + 4 / math.sqrt(values)


def _place(index: int, dim: int, ndim: int) -> str:
    if dim == 0:
        return f"sample {index}"
    return f"channel {index}" + (f" (in dimension {dim})" if ndim > 2 else "")


def _unequal(differs: torch.Tensor, name: str) -> Iterator[Gap]:
    count = int(differs.sum())
    least = _ANOTHER_TOKEN if count and differs.ndim <= 2 else 0.0
    what = f"{count:,} of the {differs.numel():,} values in {name} differ"
    yield Gap(max(count / differs.numel(), least), what)
    if differs.ndim > 1 and (values := differs[0].numel()) >= _ENOUGH_VALUES:
        most, index = map(int, differs.flatten(1).sum(1).max(0))
        what = f"{most:,} of the {values:,} values in sample {index} of {name} differ"
        yield Gap(most / values / _slack(values), what, _slack(values), True)


def _other_classes(
    ours: torch.Tensor, expected: torch.Tensor, difference: torch.Tensor, name: str
) -> Iterator[Gap]:
    """The rows in which a score that was clearly behind has come first.

    An offset that all scores share, as a language model's do, hides that from any norm.
    """
    dim, root = -1 if expected.ndim <= 3 else 1, math.sqrt(expected.numel())
    clear = _CLEAR_LEAD_OF_SIZE * float(expected.norm()) / root
    if float(difference.max() - difference.min()) <= clear:
        return
    clear = max(clear, float((expected - expected.mean(dim, True)).norm()) / root)
    lead = expected.amax(dim, True) - expected.gather(dim, ours.argmax(dim, True))
    count, rows = int((lead > clear).sum()), lead.numel()
    beyond_chance = (count - math.sqrt(count)) / rows
    yield Gap(beyond_chance, f"{name} picks another class in {count:,} of {rows:,} rows")


def _as_floats(ours: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(torch.promote_types(ours.dtype, expected.dtype), torch.float32)
    ours, expected = ours.to(dtype), expected.to(dtype)
    if dtype.is_complex:
        return torch.view_as_real(ours.resolve_conj()), torch.view_as_real(expected.resolve_conj())
    return ours, expected


def largest_value(tensor: torch.Tensor) -> float:
    """The size that rounding scales with. Masked logits would make any difference look small."""
    finite = tensor.nan_to_num(0, 0, 0)
    return float(finite.masked_fill_(finite <= _MASK_VALUE / 2, 0).abs_().max())


def _without_masked(
    ours: torch.Tensor, expected: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits masked with -1e9 would dwarf the rest, so zero them where both sides have them."""
    lowest = expected.min()
    if not lowest <= _MASK_VALUE:
        return ours, expected
    masked = (expected == lowest) & (ours <= _MASK_VALUE / 2)
    return ours.masked_fill(masked, 0), expected.masked_fill(masked, 0)
