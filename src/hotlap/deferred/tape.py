"""What the deferred operators of one model call share, and the settings that they ran under."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from hotlap.pytorch.calls import autocast_dtype

# An output layer has at least this many outputs for each input. A feed-forward layer has about 4.
WIDE = 6


class Savings(NamedTuple):
    """The kinds of work that may be left out."""

    padding: bool = False
    logits: bool = False
    attention: bool = False
    # The loss holds only some of the logits at a time.
    chunks: bool = False


for_other_knobs = torch._C._EnableTorchFunction


@dataclass(eq=False, kw_only=True)
class Tally:
    """The work of some calls: as it was written, and as it was done."""

    # Multiply-adds in linear layers, or positions where a batch is cut.
    written_work: int = 0
    done_work: int = 0
    # Rows of the output layer.
    written_logits: int = 0
    done_logits: int = 0
    chunked_losses: int = 0
    fused_attentions: int = 0
    # Why some work could not be left out.
    obstacle: str = ""

    def add(self, other: "Tally") -> None:
        for name in (each.name for each in fields(Tally) if each.type is int):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.obstacle = self.obstacle or other.obstacle


@dataclass(eq=False)
class Tape(Tally):
    savings: Savings
    # Which of its model's calls it is.
    call: int
    # The function modes that were active at the call, such as other knobs'.
    modes: list[Any] = field(default_factory=_get_current_function_mode_stack)
    families: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    is_open: bool = True
    number: int = field(default_factory=itertools.count().__next__)
    # How many earlier calls its operators reach back through.
    depth: int = 0
    has_loss: bool = False
    seed: int | None = None
    # What makes deferring unsafe for this model.
    hazard: str = ""
    # Layers share their attention mask, and so how its samples are grouped.
    mask: Any = None
    groupings: list[Any] = field(default_factory=list)
    # While it is open: what stands for each embedding table, by its id.
    tables: dict[int, torch.Tensor] = field(default_factory=dict)

    def close(self) -> None:
        self.is_open = False
        self.tables.clear()

    def draws(self) -> None:
        """The seed is drawn now, so that `torch.manual_seed` before a call decides its dropout."""
        if self.seed is None:
            self.seed = int(torch.randint(2**31, (), device="cpu"))

    @contextmanager
    def own_draws(self, device: torch.device) -> Iterator[None]:
        assert self.seed is not None
        on_cpu = device.type == "cpu"
        generator = (
            torch.default_generator if on_cpu else torch.cuda.default_generators[device.index]
        )
        state = generator.get_state()
        generator.manual_seed(self.seed)
        self.seed += 1
        try:
            yield
        finally:
            generator.set_state(state)

    @contextmanager
    def own_modes(self) -> Iterator[None]:
        """They see only what runs within `for_other_knobs`, since each costs time."""
        others = [_pop_mode() for _ in _get_current_function_mode_stack()]
        for mode in self.modes:
            _push_mode(mode)
        try:
            with torch._C.DisableTorchFunction(), ExitStack() as stack:
                if has_saving_hooks():  # a checkpoint would take this work for its own
                    plain = torch.autograd.graph.saved_tensors_hooks
                    stack.enter_context(plain(torch.Tensor.detach, lambda tensor: tensor))
                if torch._C._are_functorch_transforms_active():
                    stack.enter_context(temporarily_clear_interpreter_stack())
                yield
        finally:
            for _ in self.modes:
                _pop_mode()
            for mode in reversed(others):
                _push_mode(mode)


class Ambient(NamedTuple):
    """The thread's settings when an operator was called."""

    device_type: str
    has_grad: bool
    is_inference: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, kind: str) -> "Ambient":
        autocast = autocast_dtype(kind)
        return cls(kind, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def has_current_grad_mode(self) -> bool:
        now = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return (self.has_grad, self.is_inference) == now

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.autocast if self.autocast and dtype != torch.float64 else dtype

    @contextmanager
    def restored(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_grad),
            torch.autocast(self.device_type, self.autocast, enabled=bool(self.autocast)),
        ):
            yield


def has_saving_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


def is_in_custom_function() -> bool:
    """Autograd turns forward-mode gradients off around a `Function.forward`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def why_not_now() -> str:
    """What the running code is inside of, if that needs to see each operator as it is called."""
    if has_saving_hooks():
        return "activation checkpointing"
    if is_in_custom_function():
        return "a custom autograd function"
    if (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return "tracing or torch.func"
    return ""
