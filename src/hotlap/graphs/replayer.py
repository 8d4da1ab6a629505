"""A function that is watched, then captured, and from then on replayed while that is right."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from hotlap.data.batches import Call
from hotlap.errors import first_few
from hotlap.graphs.blame import Blocked, failure
from hotlap.graphs.capture import Capture
from hotlap.graphs.python_state import PLAIN_VALUES, PythonState
from hotlap.graphs.watching import Watch, address
from hotlap.pytorch.calls import Forward, autocast_dtype
from hotlap.pytorch.tensors import named_items, tensors_in

# Each graph keeps a step's memory, so only the usual shapes get one.
_MOST_GRAPHS, _USUAL_SHARE, _MOST_SHAPES = 4, 0.1, 1000
# The first calls may fill caches and print warnings.
_MOST_WATCHES = 4
# Capturing costs some tens of steps. A graph that lasts fewer replays than this was a loss.
_WORTHWHILE_REPLAYS, _MOST_LOSSES = 200, 4
# The first two replays are compared with the plain code, then this one, and then ever more rarely.
_LATER_COMPARISON, _RARER = 2000, 4


@dataclass
class Tally:
    """What came of a replayer. It may outlive the model, so it holds on to nothing."""

    on_blocked: Callable[[str], None]
    blocker: str | None = None
    calls: int = 0
    replays: int = 0
    # The calls that took long because they watched, captured or compared.
    preparations: int = 0


@dataclass
class Attempt:
    """How far the calls with one outline have come."""

    watches: int = 0
    # What the last watched call left, and that again once a further call has changed none of it.
    draft: PythonState | None = None
    state: PythonState | None = None
    # What the calls change in place.
    written: list[torch.Tensor] = field(default_factory=list)
    is_warm: bool = False
    # The positions of the outputs that got a gradient.
    differentiated: tuple[int, ...] = ()
    capture: Capture | None = None
    replays: int = 0
    next_comparison: int = 0


class Replayer:
    def __init__(
        self, plain: Forward, roots: Sequence[object], device: torch.device, tally: Tally
    ) -> None:
        """`roots` are the objects that `plain` works with."""
        self.plain, self.device, self.tally, self._roots = plain, device, tally, roots
        self._attempts: dict[Hashable, Attempt] = {}
        self._seen: Counter[Hashable] = Counter()
        self._losses = 0

    def capture(self, call: Call, attempt: Attempt) -> Capture:
        raise NotImplementedError

    def warm_up(self, call: Call, attempt: Attempt) -> Any:
        """An ordinary call, in which the model compiles and libraries choose their kernels."""
        attempt.is_warm = True
        return self.plain(*call.args, **call.kwargs)

    def follow(self, result: Any, attempt: Attempt) -> None:
        """Keep an eye on what is done with the result of a watched call."""

    def circumstances(self) -> Hashable:
        """What a graph depends on besides its inputs, and that may well go back and forth."""
        return autocast_dtype(self.device.type)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, attempt, capture = Call(args, kwargs), None, None
        if not (self.tally.blocker or _is_observed()):
            with self._standing_down():
                attempt = self._attempt_for(call)
                capture = attempt and self._ready(call, attempt)
        if self.tally.blocker or attempt is None:
            return self.plain(*args, **kwargs)
        if capture:
            self.tally.replays, attempt.replays = self.tally.replays + 1, attempt.replays + 1
            return capture.run(call)
        if attempt.state is None:
            return self._watch(call, attempt)
        result = self.warm_up(call, attempt)
        with self._standing_down():
            self._hold_to_state(attempt)  # a replay would leave out whatever the call changed
        return result

    def block(self, reason: str) -> None:
        self._attempts.clear()
        if not self.tally.blocker:
            self.tally.blocker = reason
            self.tally.on_blocked(reason)

    @contextmanager
    def _standing_down(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the plain code runs next, and raises it if it is its own
            self.block(failure(error))

    def _attempt_for(self, call: Call) -> Attempt | None:
        self.tally.calls += 1
        key = (outline(call, self.device), self.circumstances())
        self._seen[key] += 1
        if len(self._seen) > _MOST_SHAPES:
            raise Blocked("the inputs' shapes, or Python values among them, keep changing")
        attempt = self._attempts.get(key)
        if attempt and attempt.capture:
            return attempt
        has_room = sum(bool(each.capture) for each in self._attempts.values()) < _MOST_GRAPHS
        if has_room and self._seen[key] >= _USUAL_SHARE * self.tally.calls:
            return self._attempts.setdefault(key, Attempt())
        return None

    def _ready(self, call: Call, attempt: Attempt) -> Capture | None:
        self._hold_to_state(attempt)
        if attempt.is_warm and not attempt.capture:
            self.tally.preparations += 1
            attempt.capture = self.capture(call, attempt)
        if not (capture := attempt.capture) or capture.is_in_use():
            return None
        if attempt.replays == attempt.next_comparison:
            self.tally.preparations += 1
            later = max(_LATER_COMPARISON, _RARER * attempt.replays)
            attempt.next_comparison = later if attempt.replays else 1
            capture.compare(call)
        return capture

    def _hold_to_state(self, attempt: Attempt) -> None:
        """Start again if anything that the graph has built in has changed."""
        if attempt.state and (change := attempt.state.change()):
            self._losses = 0 if attempt.replays >= _WORTHWHILE_REPLAYS else self._losses + 1
            if self._losses == _MOST_LOSSES:
                raise Blocked(change)
            vars(attempt).update(vars(Attempt()))

    def _watch(self, call: Call, attempt: Attempt) -> Any:
        watch, given = Watch(self.device), (outline(call, self.device), list(tensors_in(call)))
        self.tally.preparations, attempt.watches = self.tally.preparations + 1, attempt.watches + 1
        with watch.watching():
            result = self.plain(*call.args, **call.kwargs)
        with self._standing_down():
            if blockers := watch.blockers or self._study(watch, call, given, result, attempt):
                if attempt.watches >= _MOST_WATCHES:
                    raise Blocked(first_few(list(dict.fromkeys(blockers))))
            else:
                self.follow(result, attempt)
        return result

    def _study(
        self, watch: Watch, call: Call, given: Any, result: Any, attempt: Attempt
    ) -> list[str]:
        """Learn what the call depends on, or else return why that can't be held fixed."""
        (form, tensors), addresses = given, set(map(address, given[1]))
        is_replaced = list(map(id, tensors)) != list(map(id, tensors_in(call)))
        if is_replaced or form != outline(call, self.device) or addresses & watch.written - {0}:
            return ["the model changes its input in place"]
        outline(result, self.device)
        before, state = attempt.draft, PythonState(watch.code, self._roots)
        attempt.draft = state
        if before and (change := before.change()):
            return [change]
        found = addresses | set(map(address, state.tensors))
        if lost := [line for each, line in watch.borrowed.items() if each not in found]:
            return lost
        if before:  # a first call often takes another branch
            attempt.state = state
            attempt.written = [each for each in state.tensors if address(each) in watch.written]
        return []


def outline(tree: Any, device: torch.device) -> tuple[Any, ...]:
    """All about some inputs or outputs but the values in their tensors."""
    if isinstance(tree, torch.Tensor):
        if tree.device != device or tree.layout != torch.strided or tree.is_nested:
            raise Blocked(f"the model takes or returns a tensor that isn't a dense one on {device}")
        return tree.shape, tree.stride(), tree.dtype, tree.requires_grad
    if isinstance(tree, (*PLAIN_VALUES, Enum)):
        return type(tree), tree
    if isinstance(tree, tuple | list):
        return type(tree), *(outline(item, device) for item in tree)
    if (fields := named_items(tree)) is not None:
        return type(tree), *((name, outline(item, device)) for name, item in fields.items())
    raise Blocked(f"the model takes or returns a {type(tree).__name__}, which a graph can't fill")


def _is_observed() -> bool:
    """Whether a profiler, a tracer or a transform needs the Python code to run."""
    return bool(
        sys.getprofile()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        or torch.is_anomaly_enabled()
        or torch.jit.is_tracing()
        or not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
    )
