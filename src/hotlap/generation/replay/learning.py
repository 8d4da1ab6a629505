"""Learning a model's decode step. Whatever shows that a replay would be wrong raises Blocked.

Two steps run as usual, to see which Python values the code reads and that it changes none. The
third is traced. The fourth is replayed and also run as usual, and the two must agree.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn

from hotlap.generation.replay.arguments import Arguments
from hotlap.generation.replay.products import Products
from hotlap.generation.replay.tracing import Tracer
from hotlap.generation.wrapping import wrapping
from hotlap.graphs.blame import Blocked
from hotlap.graphs.python_state import PythonState
from hotlap.graphs.watching import Watch, address
from hotlap.machine import devices
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.closeness import largest_value

# How far a replay may be from the step, in fp32 roundings of a tensor's largest value.
_ROUNDINGS = 256


@dataclass
class Trace:
    step: Callable[..., list[Any]]
    calls: int
    output_class: type
    # The names of the output's tensors, and of its cache.
    fields: list[str]
    cache_field: str
    is_checked: bool = False

    def run(self, arguments: Arguments) -> list[Any] | None:
        """The output's tensors and the cache's next state, or None for unsuitable inputs."""
        try:
            with torch.inference_mode():  # which spares the bookkeeping of views
                return self.step(arguments.inputs)
        except Exception:  # if it is a real error, the model's own code will raise it
            return None

    def output(self, results: list[Any], arguments: Arguments) -> Any:
        arguments.store(results[len(self.fields) :])
        tensors = {
            name: each.clone() if each.is_inference() else each
            for name, each in zip(self.fields, results, strict=False)
        }
        return self.output_class(**tensors, **{self.cache_field: arguments.cache})

    def check(self, results: list[Any], output: Any, arguments: Arguments) -> None:
        """After the model's own code has made `output` from the same arguments."""
        expected = [*map(output.get, self.fields), *arguments.state()]
        is_same = all(_agree(*pair) for pair in zip(results, expected, strict=True))
        if not is_same or Arguments(arguments.kwargs).key != arguments.key:
            raise Blocked("a replayed step differs from the model's own")
        self.is_checked = True


class Knowledge:
    """What holds until the model changes."""

    def __init__(self, model: nn.Module, whole: list[nn.Module]) -> None:
        # The parts whose calls another knob or torch.compile has taken over. A replay calls them.
        self.whole = whole
        self.state: PythonState | None = None
        self.is_steady = False
        self.traces: dict[Hashable, list[Trace]] = {}
        self._model = model
        self._code: dict[CodeType, dict[str, Any]] = {}

    @contextmanager
    def watching(self, device: torch.device, tracer: Tracer | None = None) -> Iterator[Watch]:
        watch, draws = Watch(device), devices.rng_state(device)
        with ExitStack() as stack:
            for part in self.whole:
                stack.enter_context(wrapping(part, partial(_whole, tracer, part), takes_args=True))
            with watch.watching_python():
                yield watch
        if devices.rng_state(device) != draws:
            watch.blockers.append("the step draws random numbers")

    def learn(self, watch: Watch) -> None:
        if obstacle := next(iter(watch.blockers), None) or (self.state and self.state.change()):
            raise Blocked(obstacle)
        self.is_steady = self.state is not None
        if watch.code.keys() - self._code.keys():  # another path reads other values
            self._code |= watch.code
            self.state = PythonState(self._code, [self._model])

    def trace(self, forward: Forward, arguments: Arguments, products: Products) -> Trace:
        """It runs the step on a copy of the cache."""
        assert self.state is not None
        tracer = Tracer({address(tensor) for tensor in self.state.tensors} - {0}, products)
        twin = arguments.copied(tracer.given)
        with self.watching(arguments.device, tracer) as watch, tracer:
            output = forward(**twin.kwargs)
        watch.blockers += filter(None, [tracer.obstacle])
        self.learn(watch)
        fields = [name for name, each in output.items() if isinstance(each, torch.Tensor)]
        others = [name for name in output if name not in fields]
        if len(others) != 1 or output[others[0]] is not twin.cache:
            raise Blocked("the step returns more than tensors and its cache")
        results = [*map(tracer.text, [*map(output.get, fields), *twin.state()])]
        step = tracer.program.function(tracer.inputs, results)
        trace = Trace(step, tracer.program.calls, type(output), fields, others[0])
        self.traces.setdefault(arguments.key, []).insert(0, trace)
        return trace


def _whole(tracer: Tracer | None, part: nn.Module, run: Forward, kwargs: Any, *args: Any) -> Any:
    """Unwatched, since a replay will do whatever it does."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        return tracer.call(part, args, kwargs, run) if tracer else run(*args, **kwargs)
    finally:
        sys.setprofile(watcher)


def _agree(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, torch.Tensor) and ours.is_floating_point() and ours.numel()):
        return bool(torch.as_tensor(ours).equal(torch.as_tensor(theirs)))
    bound = _ROUNDINGS * torch.finfo(torch.float32).eps * largest_value(theirs)
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and torch.allclose(ours, theirs, rtol=0, atol=bound, equal_nan=True)
