"""What is known of one operator with given sizes and settings, worked out once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hotlap.frozen.graph import Arguments, without_tensors
from hotlap.frozen.layout import Axis, axis_of, outline, period_of, sample_shape
from hotlap.frozen.rules import STARTS, Use, multiplications, named_arguments, traits_of


class Result(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass
class Plan:
    arguments: Arguments
    # Of each tensor argument, where None is for one that all samples share; and of the result.
    axes: list[Axis | None]
    result_axis: Axis
    # All that decides one sample's result but the tensors' values, whatever the batch's size.
    description: str
    multiplications: int
    # The rest is known once it has run. Without a period, its result can't be cached.
    results: list[Result | None] | None = None
    is_tuple: bool = False
    period: int = 0
    # Multiplications for each sample.
    work: int = 0

    def learn(self, returned: Any, count: int) -> None:
        self.is_tuple = isinstance(returned, tuple)
        parts = returned if self.is_tuple else (returned,)
        self.results = [
            Result(t.shape, t.stride(), t.dtype, t.device) if torch.is_tensor(t) else None
            for t in parts
        ]
        # Some of PyTorch's own code reads integer tensors without calling an operator.
        is_suited = torch.is_tensor(parts[0]) and parts[0].is_floating_point()
        if is_suited and all(part is None or torch.is_tensor(part) for part in parts):
            self.period = period_of(parts[0], self.result_axis, count)
        if self.period:
            self.work = self.multiplications * parts[0].numel() // count
            self.description += repr(outline(parts[0], self.result_axis, count))

    def placeholders(self) -> Any:
        """Tensors like its results, whose memory is never touched unless someone needs it."""
        made = tuple(
            each and torch.empty_strided(*each[:2], dtype=each.dtype, device=each.device)
            for each in self.results or ()
        )
        return made if self.is_tuple else made[0]


def make_plan(
    operator: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[torch.Tensor],
    periods: Sequence[int | None],
    count: int,
) -> Plan | None:
    """`periods` has None for each tensor from outside the frozen part."""
    traits = traits_of(operator)
    known = {
        place: axis_of(tensors[place], period, count)
        for place, period in enumerate(periods)
        if period is not None
    }
    if known:
        lead, axis = next(iter(known.items()))
    else:
        lead = STARTS[traits.name]
        rows = len(tensors[lead]) if tensors[lead].ndim else 0
        axis = Axis(0, rows // count) if rows and rows % count == 0 else None
    if not (axis and traits.rule and tensors[lead].numel()):
        return None
    found = traits.rule(Use(named_arguments(operator, args, kwargs), tensors, lead, axis.dim))
    if not found:
        return None
    axes = [None if dim is None else Axis(dim, axis.inner) for dim in found[0]]
    if axes[lead] != axis or any(not own or axes[place] != own for place, own in known.items()):
        return None
    size = tensors[lead].shape[axis.dim]
    if any(own and t.shape[own.dim] != size for t, own in zip(tensors, axes, strict=True)):
        return None

    def described(place: int) -> object:
        tensor, own = tensors[place], axes[place]
        if own is None:
            return tuple(tensor.shape), tensor.dtype
        if place in known:
            return outline(tensor, own, count)
        return sample_shape(tensor, own, count), tensor.ndim == 4 and tensor.stride(1) == 1

    arguments = without_tensors(args, kwargs)
    if traits.name == "native_group_norm":  # it is told the batch's size
        args = (*args[:3], args[3] // count, *args[4:])
    parts = [
        str(operator),
        tensors[lead].device,
        without_tensors(args, kwargs),
        *map(described, range(len(tensors))),
    ]
    return Plan(
        arguments,
        axes,
        Axis(found[1], axis.inner),
        repr(parts),
        multiplications(traits.name, tensors),
    )
