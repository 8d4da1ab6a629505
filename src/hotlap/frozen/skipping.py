"""One call of a model, in which the operators of its frozen part are skipped.

The model's Python always runs. An operator that treats each sample alone, and whose arguments owe
nothing to a trained weight or a random draw, gives an unfilled tensor and a formula for it. The
formula names every operator, setting and weight that went in. When anything else reads the tensor,
it is filled from the store, by that formula and each sample's digests. So whatever changes the
computation also changes the key, and nothing has to foresee it.
"""

import hashlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

from hotlap.frozen.digests import row_digests
from hotlap.frozen.graph import Node, Source, View, without_tensors
from hotlap.frozen.layout import Axis, axis_of, by_sample, storage_of
from hotlap.frozen.plans import Plan, make_plan
from hotlap.frozen.rules import STARTS, Traits, named_arguments, tensors_among, traits_of
from hotlap.frozen.values import Memory, Slot, Values
from hotlap.pytorch.tensors import tensors_in

_EMPTY = torch.ops.aten.empty.memory_format
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# An extension's kernel reads memory unseen, but first it makes a tensor for its result.
_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like")
_Storages = weakref.WeakSet[torch.UntypedStorage]


class Skipping(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, memory: Memory, inputs: Sequence[torch.Tensor], count: int) -> None:
        super().__init__()
        self.values = Values(memory.store, count)
        self._memory, self._count = memory, count
        self._learning = memory.weights.learning
        # What depends on trained weights or on random draws, and so won't come again.
        self._changing: _Storages = weakref.WeakSet()
        # What depends on the call's arguments. Only that can begin a frozen part.
        self._from_inputs: _Storages = weakref.WeakSet(map(storage_of, filter(_is_usual, inputs)))
        # The ordinary tensors that the nodes would read, if they had to be run.
        self._held: set[torch.UntypedStorage] = set()
        self._sources: dict[object, Source] = {}
        self._is_busy = self._has_stopped = False
        self._thread = threading.get_ident()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_stopped or (func is _EMPTY and args[0] == [0]):  # as each batch norm asks
            return func(*args, **kwargs)
        traits = traits_of(func) if isinstance(func, torch._ops.OpOverload) else None
        tensors = tensors_among(args, kwargs)
        is_usual = not types and all(map(_is_usual, tensors))
        if traits and traits.is_composite and is_usual:
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        self._is_busy = True
        try:
            if traits and is_usual:
                return self._operate(func, traits, args, kwargs, tensors)
            self._release()
            self._has_stopped = True
            return func(*args, **kwargs)
        finally:
            self._is_busy = False

    def on_raw_access(self, tensor: torch.Tensor, may_write: bool) -> None:
        is_own_thread = threading.get_ident() == self._thread
        if not is_own_thread or self._is_busy or self._has_stopped or not _is_usual(tensor):
            return
        self._is_busy = True
        try:
            with _disable_current_modes(), _as_within_an_operator():
                storage = storage_of(tensor)
                self.values.hand_over(storage)
                if may_write:
                    self._before_write(storage)
                    self._changing.add(storage)
        finally:
            self._is_busy = False

    def is_frozen(self, tensors: list[torch.Tensor]) -> bool:
        with torch._C.DisableTorchFunction():
            if self._has_stopped or not all(_is_usual(t) and not t.requires_grad for t in tensors):
                return False
            storages = map(storage_of, tensors)
            return not any(each in self._changing or each in self._learning for each in storages)

    def finish(self) -> None:
        """Once the mode has ended: the outputs, and whatever the model has kept, get values."""
        self._has_stopped = True
        with _as_within_an_operator():
            self._release()

    def _operate(
        self, func: Any, traits: Traits, args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> Any:
        storages = list(map(storage_of, tensors))
        if traits.is_view:
            return self._view(func(*args, **kwargs), storages[0])
        if torch.is_grad_enabled():
            for tensor, storage in zip(tensors, storages, strict=True):
                if tensor.requires_grad:
                    self._learning.add(storage)
        is_changing = any(each in self._changing or each in self._learning for each in storages)
        if traits.rule and not is_changing:
            slots = list(map(self.values.slots.get, storages))
            if plan := self._plan(func, traits, args, kwargs, tensors, slots):
                return self._in_frozen_part(func, traits, args, kwargs, tensors, slots, plan)
        return self._ordinary(func, traits, args, kwargs, storages, is_changing)

    def _ordinary(
        self,
        func: Any,
        traits: Traits,
        args: Any,
        kwargs: Any,
        storages: list[torch.UntypedStorage],
        is_changing: bool,
    ) -> Any:
        has_samples = any(
            each in self._from_inputs or each in self.values.slots for each in storages
        )
        for storage in storages:
            self.values.hand_over(storage)
        if traits.written or "batch_norm" in traits.name:
            named = named_arguments(func, args, kwargs)
            # Batch norm's schema doesn't admit to updating its statistics.
            names = traits.written or ("running_mean", "running_var") * bool(named.get("training"))
            # What is normalised with the batch's statistics differs with every shuffle.
            is_changing |= has_samples and bool(named.get("training"))
            for tensor in tensors_in([named.get(name) for name in names]):
                self._before_write(storage_of(tensor))
        if func.namespace != "aten":  # nor do those of the collectives admit to writing
            for storage in storages:
                self._before_write(storage)
            is_changing = True
        result = func(*args, **kwargs)
        if traits.name in _ALLOCATING and result.numel():
            for storage in list(self.values.slots):
                self.values.hand_over(storage)
        made = [storage_of(tensor) for tensor in tensors_in(result) if _is_usual(tensor)]
        if is_changing or traits.is_random:
            self._changing.update(made)
        elif has_samples:
            self._from_inputs.update(made)
        return result

    def _view(self, result: Any, storage: torch.UntypedStorage) -> Any:
        if slot := self.values.slots.get(storage):
            for view in result if isinstance(result, list | tuple) else (result,):
                # `torch.tensor([x[0, 0]])` reads such a view without calling an operator.
                if view.dtype != slot.dtype or not axis_of(view, slot.period, self._count):
                    self.values.hand_over(storage)
        return result

    def _plan(
        self,
        func: Any,
        traits: Traits,
        args: Any,
        kwargs: Any,
        tensors: list[torch.Tensor],
        slots: list[Slot | None],
    ) -> Plan | None:
        start = STARTS.get(traits.name)
        may_start = start is not None and storage_of(tensors[start]) in self._from_inputs
        if not (slots[0] if traits.written else any(slots) or may_start):
            return None
        if any(slot and slot.dtype != t.dtype for slot, t in zip(slots, tensors, strict=True)):
            return None
        periods = tuple(slot.period if slot else None for slot in slots)
        forms = [
            (t.shape, t.stride(), slot and t.storage_offset(), t.dtype, t.device)
            for t, slot in zip(tensors, slots, strict=True)
        ]
        # The settings are compared as text, since 1, 1.0 and True are equal.
        key = func, repr(without_tensors(args, kwargs)), self._count, periods, *forms
        plans = self._memory.plans
        if key not in plans:
            plans[key] = make_plan(func, args, kwargs, tensors, periods, self._count)
        plan = plans[key]
        return plan if plan and (plan.results is None or plan.period or traits.written) else None

    def _in_frozen_part(
        self,
        func: Any,
        traits: Traits,
        args: Any,
        kwargs: Any,
        tensors: list[torch.Tensor],
        slots: list[Slot | None],
        plan: Plan,
    ) -> Any:
        operands, sources, parts = self._operands(tensors, slots, plan)
        # With a new sample the batch must be computed anyway, and that is cheapest at once.
        is_new = any(source.has_new_samples for source in sources)
        runs = plan.results is None or is_new or self.values.has_evaluated
        if runs:
            for tensor in tensors:
                self.values.fill(storage_of(tensor))
            result = func(*args, **kwargs)
            if plan.results is None:
                plan.learn(result, self._count)
        else:
            result = args[0] if traits.written else plan.placeholders()
        node = Node(
            func,
            plan.arguments,
            operands,
            bool(traits.written),
            hashlib.sha256(repr((plan.description, parts)).encode()).digest(),
            sources,
            plan.work + max((slot.node.work for slot in slots if slot), default=0),
        )
        if traits.written and slots[0]:
            edited = Slot(node, 0, slots[0].dtype, slots[0].period, runs)
            self.values.slots[storage_of(tensors[0])] = edited
        elif plan.period:
            for place, each in enumerate(result if plan.is_tuple else (result,)):
                if each is not None and each.numel():
                    period = 0 if place else plan.period
                    self.values.slots[storage_of(each)] = Slot(
                        node, place, each.dtype, period, runs
                    )
        else:  # the frozen part ends before this operator, as later calls will know at once
            for tensor in tensors:
                self.values.hand_over(storage_of(tensor))
        return result

    def _operands(
        self, tensors: Sequence[torch.Tensor], slots: Sequence[Slot | None], plan: Plan
    ) -> tuple[list[View | torch.Tensor], tuple[Source, ...], list[object]]:
        """For a node: its operands, its sources, and the operands' parts in its formula."""
        operands: list[View | torch.Tensor] = []
        places: dict[Source, int] = {}
        parts: list[object] = []
        for tensor, slot, axis in zip(tensors, slots, plan.axes, strict=True):
            if slot:
                offset = int(tensor.storage_offset())
                operands.append(View(slot.node, slot.result, tensor.shape, tensor.stride(), offset))
                own = [places.setdefault(each, len(places)) for each in slot.node.sources]
                parts.append((slot.node.formula, own))
                continue
            operands.append(tensor.detach())  # which a later `tensor.data = ...` can't change
            self._held.add(storage_of(tensor))
            if axis:
                parts.append(places.setdefault(self._source(tensor, axis), len(places)))
            else:
                parts.append(self._memory.weights.digest(tensor))
        return operands, tuple(places), parts

    def _source(self, tensor: torch.Tensor, axis: Axis) -> Source:
        if not tensor.stride(axis.dim):  # such as a weight that is expanded to the batch's size
            shared = self._memory.weights.digest(tensor.select(axis.dim, 0))
            return Source([hashlib.sha256(b"each" + shared).digest()] * self._count)
        view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        if (source := self._sources.get(key := (storage_of(tensor), view, axis))) is None:
            source = self._sources[key] = Source(row_digests(by_sample(tensor, axis, self._count)))
            source.has_new_samples = not self._memory.store.inputs.issuperset(source.digests)
        return source

    def _before_write(self, storage: torch.UntypedStorage) -> None:
        if storage in self._held:
            self._release()
        self.values.slots.pop(storage, None)
        self._memory.weights.written(storage)

    def _release(self) -> None:
        self.values.release()
        self._held.clear()
        self._sources.clear()


def may_be_skipped(arguments: Any) -> bool:
    """Whether a call with these is in a frozen part that is being cached."""
    mode = _get_current_dispatch_mode()
    return isinstance(mode, Skipping) and mode.is_frozen(list(tensors_in(arguments)))


@contextmanager
def _as_within_an_operator() -> Iterator[None]:
    """The nodes were noted below autocast, autograd and other knobs, and must run there too."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def _is_usual(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor.is_complex() or tensor.is_neg())
    )
