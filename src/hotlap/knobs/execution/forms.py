"""A module as TorchScript or an engine runs it, for one kind of call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import Flat, Signature, WrongCall
from hotlap.engines.spot_checks import SpotChecks
from hotlap.knobs.base import Context, Role
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import rehearsing
from hotlap.pytorch.weight_watch import numpy_gets_copies

# Of the whole model's parameters. A smaller part is not worth a conversion.
_SMALLEST_PART = 0.01


class NotYet(Exception):
    """The form needs to see more calls first."""


class Form:
    # Its place in the whole model, and its size.
    path, parameters = "", 0
    # How long its first call took in PyTorch.
    plain_seconds = 0.0
    has_run = False
    scripted: torch.jit.ScriptModule | None = None

    def __init__(self, context: Context, flat: Flat | None) -> None:
        self.context, self.flat = context, flat
        self.signature: Signature | None = flat.signature if flat else None
        self.checks = SpotChecks(is_scheduled=context.is_real)
        # Counts whatever made a call slow, such as an export for new sizes.
        self.preparations = 0
        self._kinds: list[object] | None = None

    def follow(self, model: nn.Module) -> None:
        """A script that is run again has a new model, equal to the last."""
        self.flat = self.flat and Flat(model, self.flat.signature)

    def inputs(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        """Raises WrongCall if it is for other arguments."""
        assert self.signature
        tensors = self.signature.flatten(args, kwargs)
        kinds: list[object] = [(t.dtype, t.ndim, t.is_cpu, t.layout) for t in tensors]
        if self._kinds is None:
            self._kinds = kinds
        elif kinds != self._kinds:
            raise WrongCall("its tensors are of other types, ranks or devices")
        return tensors

    def run(self, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        assert self.signature
        return self.signature.fill_output(self.run_flat(tensors))

    def run_flat(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        raise NotImplementedError

    def described(self) -> str:
        raise NotImplementedError


class Converter(Protocol):
    """The knob, as the calls that it has put in place see it."""

    role: ClassVar[Role]
    context: Context
    is_approximate: bool
    has_run: bool
    preparations: int
    # Both by the key of a model and its call. The second has the reasons.
    kept: dict[str, Form]
    refused: dict[str, str]

    def convert(self, model: nn.Module, call: Call, output: Any, key: str) -> Form: ...

    def add(self, key: str, form: Form) -> None: ...

    def note(self, message: str, is_fault: bool = False) -> None: ...


@contextmanager
def converting(model: nn.Module) -> Iterator[None]:
    """Exporters and quantizers draw random numbers too, which the job must not miss."""
    with seeded(0), rehearsing(model), numpy_gets_copies():
        yield


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def largest_parts(module: nn.Module, whole: nn.Module) -> list[nn.Module]:
    """Its children that have several layers and enough of the weights, the largest first."""

    def called(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from (
                called(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
            )

    least = max(1.0, _SMALLEST_PART * size_of(whole))
    parts = (part for part in called(module) if part._modules and size_of(part) >= least)
    return sorted(dict.fromkeys(parts), key=size_of, reverse=True)
