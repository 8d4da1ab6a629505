"""The counting pass: FLOPs, bytes, operators and shapes of one step."""

import itertools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from hotlap.generation import hooks
from hotlap.knobs.recording import OperatorTimes
from hotlap.profiling.call_tree import CallTree
from hotlap.profiling.flops import FORMULAS
from hotlap.profiling.operator_times import OperatorClock
from hotlap.profiling.recorder import Recorder, Shapes
from hotlap.profiling.sites import Site
from hotlap.profiling.thinning import Thinning
from hotlap.profiling.waste import WasteSurvey
from hotlap.pytorch.calls import calling
from hotlap.pytorch.tensors import tensors_in
from hotlap.runners.stepper import VALIDATION, Stepper

FLOPS, MOVED, CALLS, SAVED, SUBNORMAL = range(5)

_HEAVY = re.compile(r"conv(?!ert)|mm$|matmul|linear$|attention|rnn|lstm|gru|fft|linalg|cdist")
_NO_WORK = re.compile(r"empty|^_?unsafe_view|^detach|^lift_fresh|^_local_scalar|^set_|^sym_")
# These read a few rows of their first argument, not all of it.
_LOOKUPS = ("embedding", "_embedding_bag", "index", "index_select", "gather")
_SUBNORMAL_SHARE, _SUBNORMAL_SAMPLE = 0.01, 2**16
_FORBID_HOOKS = "_saved_tensors_hooks_disable"


@dataclass
class Counts:
    by_slot: NDArray[np.float64]  # slots × the five columns above
    whole_step: NDArray[np.float64]
    shapes: dict[str, tuple[Shapes, Shapes]]  # of each path's first call
    without_formula: list[str]
    has_saved: bool
    operators: OperatorTimes
    # Of a generation: its rounds, and the bytes that a late call of each model reads and writes.
    rounds: float
    call_bytes: dict[Site, float]

    def stretched(self, factors: NDArray[np.float64]) -> "Counts":
        by_slot = self.by_slot * factors[: len(self.by_slot), None]
        whole_step = self.whole_step + (by_slot - self.by_slot).sum(0)
        return replace(self, by_slot=by_slot, whole_step=whole_step)


def count_step(runner: Stepper, sites: list[Site], tree: CallTree) -> Counts:
    counter = _Counter(runner.model, OperatorClock(runner.device), WasteSurvey(runner))
    # Compiled code and engines bypass the dispatcher, so count what they were made from.
    converted = [site.module for site in sites if site.by_recipe]
    thinning, steps = Thinning(counter.paused), runner.counted_steps()
    with ExitStack() as stack:
        for module in converted:
            stack.enter_context(calling(module, None))
            for generator in hooks.generators_in(module).values():
                stack.enter_context(hooks.untuned(generator))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        thinned = thinning if runner.generates or steps > 1 else None
        recorder = Recorder(runner, sites, lambda: tuple(counter.totals), True, thinned)
        stack.enter_context(counter.watching_saved())
        with recorder.recording():
            rounds = runner.counted_step(counter)
    reading = tree.read(recorder.events)
    stretches = np.diff([event[2] for event in recorder.events], axis=0).astype(float)
    call_bytes = {
        site: float(stretches[each.start : each.end, MOVED].sum())
        for site, each in thinning.latest.items()
    }
    weights = thinning.weights(len(stretches)) / steps
    stretches *= weights[:, None]
    by_slot = np.zeros((2 * len(tree.calls) + 1, len(counter.totals)))
    np.add.at(by_slot, reading.slots[:-1], stretches)  # -1, which is nobody's, is the last row
    shapes = {
        call.path: recorder.shapes[start]
        for call, start, _ in reversed(reading.spans)
        if start in recorder.shapes
    }
    in_step = np.array(reading.phases[:-1]) != VALIDATION
    calls = [event[2][CALLS] for event in recorder.events]
    in_model = {
        number: float(weights[index])
        for index, phase in enumerate(reading.phases[:-1])
        if phase in ("forward", "backward")
        for number in range(calls[index], calls[index + 1])
    }
    forward = (index for index, phase in enumerate(reading.phases[:-1]) if phase == "forward")
    waste = counter.survey.result([n for i in forward for n in range(calls[i], calls[i + 1])])
    return Counts(
        by_slot[:-1],
        stretches[in_step].sum(0),
        shapes,
        sorted(counter.without_formula),
        counter.has_saved,
        replace(counter.clock.times(in_model), waste=waste),
        rounds,
        call_bytes,
    )


class _Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module, clock: OperatorClock, survey: WasteSurvey) -> None:
        super().__init__()
        self.survey = survey
        self.clock, self.totals = clock, [0] * 5
        self.without_formula: set[str] = set()
        self.has_saved = True
        held = itertools.chain(model.parameters(), model.buffers())
        self._storages = {storage.data_ptr() for storage in map(_storage, held) if storage}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]
        formula = FORMULAS.get(name.removesuffix("_")) if func.namespace == "aten" else None
        if not formula and isinstance(func, torch._ops.OpOverload) and func.namespace == "aten":
            # In inference mode operators such as `linear` arrive whole.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result, seconds = self.clock.timed(func, args, kwargs)
        if getattr(func, "is_view", False) or _NO_WORK.search(name):
            return result
        if func.namespace in ("prim", "profiler", "c10d"):
            return result
        read = [result] if name in _LOOKUPS else [args, kwargs]
        self.totals[CALLS] += 1
        self.clock.note(name, func, args, result, seconds, is_product=bool(formula))
        self.survey.note(func, args, kwargs, result, seconds)
        self.totals[MOVED] += sum(map(_bytes, tensors_in([read, result])))
        if formula:
            self.totals[FLOPS] += 2 * formula(args, result)
            self.totals[SUBNORMAL] += any(map(_is_often_subnormal, tensors_in(args)))
        elif func.namespace != "aten" or _HEAVY.search(name):
            self.without_formula.add(f"{func.namespace}::{name}")
        return result

    def paused(self) -> AbstractContextManager[Any]:
        return _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext()

    @contextmanager
    def watching_saved(self) -> Iterator[None]:
        def pack(tensor: torch.Tensor) -> torch.Tensor:
            with torch._C.DisableTorchFunction():
                storage = _storage(tensor)
                if storage is not None and storage.data_ptr() not in self._storages:
                    self._storages.add(storage.data_ptr())
                    self.totals[SAVED] += storage.nbytes()
                return tensor.detach()

        def give_way(*args: Any, **kwargs: Any) -> None:
            """torch.func forbids such hooks, and would raise in the user's code."""
            self.has_saved = False
            hooks.close()
            forbid(*args, **kwargs)

        forbid = getattr(torch._C._autograd, _FORBID_HOOKS)
        with ExitStack() as hooks, mock.patch.object(torch._C._autograd, _FORBID_HOOKS, give_way):
            hooks.enter_context(
                torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
            )
            yield


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _bytes(tensor: torch.Tensor) -> int:
    storage = _storage(tensor)
    # An expanded tensor has more elements than memory.
    return 0 if storage is None else min(storage.nbytes(), tensor.numel() * tensor.element_size())


def _is_often_subnormal(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    if not dense or tensor.dtype not in (torch.float32, torch.float64) or not tensor.numel():
        return False
    stride = tensor.numel() // _SUBNORMAL_SAMPLE | 1  # odd, so that it doesn't stay in a column
    size = tensor.detach().flatten()[::stride].abs()
    subnormal = (size > 0) & (size < torch.finfo(tensor.dtype).tiny)
    return int(subnormal.sum()) > _SUBNORMAL_SHARE * size.numel()
