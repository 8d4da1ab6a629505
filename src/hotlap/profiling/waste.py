"""In the counting pass: which work owes nothing to trained weights, and which gradients idle."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from hotlap.data.loaders.apart import apart
from hotlap.frozen.layout import storage_of
from hotlap.frozen.rules import named_arguments, tensors_among, traits_of
from hotlap.knobs.reuse.waste import Waste
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.tensors import held_by, snapshot, tensors_in
from hotlap.runners.stepper import Stepper
from hotlap.unread.sparse import is_plain_sgd, tables_of

_PROBED_SAMPLES, _PROBES = 4, 3
# A table must have this many rows for each one that a step looks up.
_ROWS_FOR_EACH_LOOKUP = 4


class _Origin(Flag):
    """What went into a tensor."""

    FROZEN_WEIGHT = auto()
    TRAINED_WEIGHT = auto()
    IDLE_WEIGHT = auto()
    BATCH_STATISTICS = auto()
    DROPOUT = auto()


_NOTHING = _Origin(0)
_OBSTACLES = {
    _Origin.BATCH_STATISTICS: "batch norm in training mode",
    _Origin.DROPOUT: "dropout in training mode",
}


class WasteSurvey:
    """An estimate, which decides only what is tried. The knobs decide anew as they run."""

    def __init__(self, runner: Stepper) -> None:
        self._runner = runner
        self._optimizers: Sequence[Optimizer] = getattr(
            getattr(runner, "finder", None), "optimizers", runner.optimizers
        )
        held = {id(weight) for each in self._optimizers for weight in held_by(each)}
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]
        self._origins = weakref.WeakKeyDictionary()
        self._weights: dict[torch.UntypedStorage, torch.Tensor] = {}
        for weight in filter(has_plain_memory, runner.model.parameters()):
            is_trained = weight.requires_grad and (id(weight) in held or not held)
            origin = _Origin.TRAINED_WEIGHT if is_trained else _Origin.FROZEN_WEIGHT
            self._origins[storage_of(weight)] = origin
            self._weights[storage_of(weight)] = weight
        # For each counted operator: its origin, its seconds, and how many passes over it backward
        # makes in all, and for idle weights alone.
        self._log: list[tuple[_Origin, float, int, int]] = []
        self._idle: set[int] = set()
        self._lookups: Counter[int] = Counter()
        self._multiplied: set[int] = set()

    def note(self, operator: Any, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        origin, passes, idle = _NOTHING, 0, 0
        name = traits_of(operator).name if isinstance(operator, torch._ops.OpOverload) else ""
        is_forward = torch._C._current_graph_task_id() < 0
        for tensor in filter(has_plain_memory, tensors_among(args, kwargs) if is_forward else ()):
            own = self._origins.get(storage_of(tensor), _NOTHING)
            weight = self._weights.get(storage_of(tensor))
            if tensor.requires_grad and torch.is_grad_enabled():
                if weight is not None and own is _Origin.FROZEN_WEIGHT:
                    own = _Origin.IDLE_WEIGHT
                    self._idle.add(id(weight))
                if weight is None or tensor.ndim > 1:  # a bias's gradient costs next to nothing
                    passes += 1
                    idle += _Origin.IDLE_WEIGHT in own and _Origin.TRAINED_WEIGHT not in own
                if weight is not None and name == "embedding":
                    self._lookups[id(weight)] += args[1].numel()
                elif weight is not None:
                    self._multiplied.add(id(weight))
            origin |= own
        if "batch_norm" in name and named_arguments(operator, args, kwargs).get("training"):
            origin |= _Origin.BATCH_STATISTICS
        if name.startswith(("bernoulli", "native_dropout")):
            origin |= _Origin.DROPOUT
        for tensor in filter(has_plain_memory, tensors_in(result)):
            if storage_of(tensor) not in self._weights:
                self._origins[storage_of(tensor)] = origin
        self._log.append((origin, seconds, passes, idle))

    def result(self, in_forward: Sequence[int]) -> Waste:
        """Of the operators with these positions in the step."""
        log = [self._log[index] for index in in_forward]
        if self._runner.mode != "train" or not (total := sum(entry[1] for entry in log)):
            return Waste()
        frozen = blocked = 0.0
        obstacles = _NOTHING
        for origin, seconds, _, _ in log:
            if origin is _Origin.FROZEN_WEIGHT:
                frozen += seconds
            elif origin & ~(_Origin.BATCH_STATISTICS | _Origin.DROPOUT) is _Origin.FROZEN_WEIGHT:
                blocked += seconds
                obstacles |= origin
        backward = sum(seconds * passes for _, seconds, passes, _ in log)
        idle = sum(seconds * passes for _, seconds, _, passes in log)
        is_cut_off = blocked > frozen  # what little comes before the obstacle is large to keep
        return Waste(
            frozen=0.0 if is_cut_off else frozen / total,
            blocked=(blocked + frozen * is_cut_off) / total,
            obstacles=tuple(words for flag, words in _OBSTACLES.items() if flag in obstacles),
            do_inputs_repeat=not (frozen + blocked)
            or _do_samples_repeat(self._runner.given_data()),
            idle=backward and idle / backward,
            idle_weights=len(self._idle),
            sparse_tables=self._sparse_tables(),
        )

    def _sparse_tables(self) -> tuple[tuple[int, ...], ...]:
        plain = {
            id(weight)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if is_plain_sgd(optimizer, group)
            for weight in group["params"]
        }
        return tuple(
            tuple(weight.shape)
            for weight in (table.weight for table in tables_of(self._runner.model))
            if id(weight) in plain - self._multiplied
            and 0 < _ROWS_FOR_EACH_LOOKUP * self._lookups[id(weight)] <= len(weight)
        )


def _do_samples_repeat(data: object) -> bool:
    """Where it can't be asked, a trial will tell."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return True
    try:
        return apart(_are_same_again, data.dataset, data.collate_fn)
    except Exception:  # it has keys of its own, say, or can't be read in another process
        return True


def _are_same_again(dataset: Any, collate: Callable[[list[Any]], Any]) -> bool:
    for index in range(min(_PROBED_SAMPLES, len(dataset))):
        first, *later = (
            list(tensors_in(snapshot(collate([dataset[index]])))) for _ in range(_PROBES)
        )
        if not all(all(map(torch.equal, first, again)) for again in later):
            return False
    return True
