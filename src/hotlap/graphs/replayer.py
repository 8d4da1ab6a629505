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

from hotlap.calls import Forward
from hotlap.data.batches import Call
from hotlap.errors import first_few
from hotlap.graphs.blame import Blocked, failure
from hotlap.graphs.capture import Capture
from hotlap.graphs.python_state import PLAIN_VALUES, PythonState
from hotlap.graphs.watching import Watch, address
from hotlap.tensors import named_items, tensors_in

# Each graph keeps a step's memory, so only the usual shapes get one.
_MOST_GRAPHS, _USUAL_SHARE, _MOST_SHAPES = 4, 0.1, 1000
# A first call may fill caches and print warnings.
_WATCHES = 2
# Capturing costs some tens of steps. A graph that lasts fewer replays than this was a loss.
_WORTHWHILE_REPLAYS, _MOST_LOSSES = 200, 4
# The second replay is compared with the plain code, then this one, and then ever more rarely.
_SECOND_COMPARISON, _RARER = 2000, 4


@dataclass
class Attempt:
    """How far the calls with one outline have come."""

    watches: int = 0
    state: PythonState | None = None
    # What the calls change in place.
    written: list[torch.Tensor] = field(default_factory=list)
    is_warm: bool = False
    # The positions of the outputs that got a gradient.
    differentiated: tuple[int, ...] = ()
    capture: Capture | None = None
    replays: int = 0
    next_comparison: int = 1


class Replayer:
    def __init__(
        self,
        plain: Forward,
        roots: Sequence[object],
        device: torch.device,
        on_blocked: Callable[[str], None],
    ) -> None:
        """`roots` are the objects that `plain` works with."""
        self.plain, self.device = plain, device
        self.blocker: str | None = None
        self.calls = self.replays = 0
        # The calls that took long because they watched, captured or compared.
        self.preparations = 0
        self._roots, self._on_blocked = roots, on_blocked
        self._attempts: dict[Hashable, Attempt] = {}
        self._seen: Counter[Hashable] = Counter()
        self._losses = 0

    def capture(self, call: Call, attempt: Attempt) -> Capture:
        raise NotImplementedError

    def warm_up(self, call: Call, attempt: Attempt) -> Any:
        """An ordinary call, in which the model compiles and libraries choose their kernels."""
        attempt.is_warm = True
        return self.plain(*call.args, **call.kwargs)

    def circumstances(self) -> Hashable:
        """What a graph depends on besides its inputs, and that may well go back and forth."""
        return autocast_dtype(self.device)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, attempt, capture = Call(args, kwargs), None, None
        if not (self.blocker or _is_observed()):
            with self._standing_down():
                attempt = self._attempt_for(call)
                capture = attempt and self._ready(call, attempt)
        if self.blocker or attempt is None:
            return self.plain(*args, **kwargs)
        if capture:
            self.replays, attempt.replays = self.replays + 1, attempt.replays + 1
            return capture.run(call)
        if attempt.state is None:
            return self._watch(call, attempt)
        result = self.warm_up(call, attempt)
        with self._standing_down():
            self._hold_to_state(attempt)  # a replay would leave out whatever the call changed
        return result

    def block(self, reason: str) -> None:
        self.blocker = reason
        self._attempts.clear()
        self._on_blocked(reason)

    @contextmanager
    def _standing_down(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the plain code runs next, and raises it if it is its own
            self.block(failure(error))

    def _attempt_for(self, call: Call) -> Attempt | None:
        self.calls += 1
        key = (outline(call, self.device), self.circumstances())
        self._seen[key] += 1
        if len(self._seen) > _MOST_SHAPES:
            raise Blocked("the inputs' shapes, or Python values among them, keep changing")
        attempt = self._attempts.get(key)
        if attempt and attempt.capture:
            return attempt
        has_room = sum(bool(each.capture) for each in self._attempts.values()) < _MOST_GRAPHS
        if has_room and self._seen[key] >= _USUAL_SHARE * self.calls:
            return self._attempts.setdefault(key, Attempt())
        return None

    def _ready(self, call: Call, attempt: Attempt) -> Capture | None:
        self._hold_to_state(attempt)
        if attempt.is_warm and not attempt.capture:
            self.preparations += 1
            attempt.capture = self.capture(call, attempt)
        if not (capture := attempt.capture) or capture.is_in_use():
            return None
        if attempt.replays == attempt.next_comparison:
            self.preparations += 1
            attempt.next_comparison = max(_SECOND_COMPARISON, _RARER * attempt.replays)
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
        watch, given = Watch(self.device), set(map(address, tensors_in(call)))
        self.preparations, attempt.watches = self.preparations + 1, attempt.watches + 1
        with watch.watching():
            result = self.plain(*call.args, **call.kwargs)
        with self._standing_down():
            blockers = watch.blockers
            if given & watch.written - {0}:
                blockers.append("the model changes its input in place")
            if not blockers:
                outline(result, self.device)
                state = PythonState(watch.code, self._roots)
                found = given | set(map(address, state.tensors))
                blockers = [line for each, line in watch.borrowed.items() if each not in found]
            if not blockers:
                attempt.state = state
                attempt.written = [each for each in state.tensors if address(each) in watch.written]
            elif attempt.watches >= _WATCHES:
                raise Blocked(first_few(list(dict.fromkeys(blockers))))
        return result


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


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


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
