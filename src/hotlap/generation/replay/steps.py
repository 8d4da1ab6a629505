"""Learning a model's decode step, and replaying it for as long as that is sound.

Two steps run as usual, to see which Python values the code reads and that it changes none. The
third is traced. The fourth is replayed and also run as usual, and the two must agree.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn

from hotlap.errors import one_line
from hotlap.generation.caches import cache_in, is_plain
from hotlap.generation.replay.arguments import Arguments
from hotlap.generation.replay.growing import settle
from hotlap.generation.replay.products import Products
from hotlap.generation.replay.tracing import Tracer
from hotlap.graphs.blame import Blocked
from hotlap.graphs.python_state import PythonState
from hotlap.graphs.watching import Watch, address
from hotlap.pytorch.calls import SLOT, Forward, calling, get_call, has_hooks

# Tracing takes as long as some tens of steps save, so further traces must be earned.
_FREE_TRACES, _REPLAYS_FOR_A_TRACE = 6, 100
_ROUNDINGS = 64


@dataclass
class Tally:
    replayed: int = 0
    plain: int = 0
    traces: int = 0
    calls: int = 0
    obstacle: str = ""


@dataclass
class _Trace:
    step: Callable[..., list[Any]]
    output_class: type
    # Of the output's tensors, and of its cache.
    fields: list[str]
    cache_field: str
    is_checked: bool = False

    def run(self, arguments: Arguments) -> list[Any] | None:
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


@dataclass
class _Knowledge:
    """What holds until the model changes."""

    # The parts whose calls another knob or torch.compile has taken over. They are called whole.
    whole: list[nn.Module]
    code: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    state: PythonState | None = None
    is_steady: bool = False
    traces: dict[Hashable, list[_Trace]] = field(default_factory=dict)


class _StandIn:
    run: Forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


class Steps:
    """Of one model."""

    def __init__(self, tally: Tally, on_obstacle: Callable[[str], None]) -> None:
        self._tally, self._on_obstacle = tally, on_obstacle
        self._known = _Knowledge([])
        self._products, self._is_blocked = Products(), False
        self._stand_in = _StandIn()

    @contextmanager
    def replaying(self, model: nn.Module, may_change: bool) -> Iterator[None]:
        """Around one decoding. `may_change` says that the job's own code runs between its steps."""
        calls = 0
        is_fit, cache = False, None

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls, is_fit, cache
            calls += 1
            if calls == 2 or (calls > 2 and may_change):
                is_fit = self._is_fit(model, kwargs)
            if is_fit and not (args or self._is_blocked) and cache_in(kwargs) is not None:
                cache = cache_in(kwargs)
                return self._step(model, plain, kwargs)
            self._tally.plain += calls > 1
            return plain(*args, **kwargs)

        if "forward" in vars(model):
            self._tally.obstacle = "the model's forward has been replaced"
            yield
            return
        # The model's attributes are watched, so they must be the same in each decoding.
        plain, stand_in = model.forward, self._stand_in
        vars(stand_in).update(run=forward, __wrapped__=plain)
        vars(model)["forward"] = stand_in
        try:
            with calling(model, get_call(model)):
                yield
        finally:
            del vars(model)["forward"]
            vars(stand_in).clear()
            if cache is not None:
                settle(cache)

    def _is_fit(self, model: nn.Module, kwargs: dict[str, Any]) -> bool:
        parts = list(model.modules())[1:]
        if obstacle := _obstacle(model, parts, kwargs):
            self._tally.obstacle = obstacle
            return False
        whole, state = [part for part in parts if SLOT in vars(part)], self._known.state
        if whole != self._known.whole or (state and state.change()):
            self._known = _Knowledge(whole)
        return True

    def _step(self, model: nn.Module, plain: Forward, kwargs: dict[str, Any]) -> Any:
        known, tally = self._known, self._tally
        try:
            arguments = Arguments(kwargs)
        except Blocked as error:
            tally.obstacle, tally.plain = str(error), tally.plain + 1
            return plain(**kwargs)
        for trace in known.traces.get(arguments.key, ()):
            if (results := trace.run(arguments)) is not None:
                if not trace.is_checked:
                    return self._checked(trace, results, plain, arguments)
                tally.replayed += 1
                return trace.output(results, arguments)
        tally.plain += 1
        if tally.traces >= _FREE_TRACES + tally.replayed // _REPLAYS_FOR_A_TRACE:
            tally.obstacle = "the model, or the path through its code, keeps changing"
        elif not known.is_steady:
            return self._watched(model, plain, arguments)
        else:
            self._trace(model, plain, arguments)
        return plain(**kwargs)

    def _watched(self, model: nn.Module, plain: Forward, arguments: Arguments) -> Any:
        known, watch = self._known, Watch(arguments.inputs[0].device)
        draws = _random_state(arguments.inputs[0].device)
        with watch.watching_python():
            output = plain(**arguments.kwargs)
        with self._learning():
            if watch.blockers:
                raise Blocked(watch.blockers[0])
            if not torch.equal(draws, _random_state(arguments.inputs[0].device)):
                raise Blocked("the step draws random numbers")
            if known.state and (change := known.state.change()):
                raise Blocked(change)
            known.is_steady = known.state is not None
            if not known.is_steady or watch.code.keys() - known.code.keys():
                self._tally.traces += not known.is_steady
                known.code |= watch.code
                known.state = PythonState(known.code, [model])
        return output

    def _trace(self, model: nn.Module, plain: Forward, arguments: Arguments) -> None:
        known, watch = self._known, Watch(arguments.inputs[0].device)
        assert known.state is not None
        self._tally.traces += 1
        tracer = Tracer({address(tensor) for tensor in known.state.tensors} - {0}, self._products)
        with self._learning():
            twin = arguments.copied(tracer.given)
            with ExitStack() as stack:
                for part in known.whole:
                    stack.enter_context(
                        calling(part, partial(_whole, tracer, part, get_call(part)))
                    )
                with tracer, watch.watching_python():
                    output = plain(**twin.kwargs)
            if obstacle := tracer.obstacle or known.state.change():
                raise Blocked(obstacle)
            if watch.code.keys() - known.code.keys():  # another path reads other values
                known.code |= watch.code
                known.state = PythonState(known.code, [model])
            fields = [name for name, each in output.items() if isinstance(each, torch.Tensor)]
            others = [name for name in output if name not in fields]
            if len(others) != 1 or output[others[0]] is not twin.cache:
                raise Blocked("the step returns more than tensors and its cache")
            results = [*map(tracer.text, [*map(output.get, fields), *twin.state()])]
            step = tracer.program.function(tracer.inputs, results)
            trace = _Trace(step, type(output), fields, others[0])
            known.traces.setdefault(arguments.key, []).insert(0, trace)
            self._tally.calls = tracer.program.calls

    def _checked(self, trace: _Trace, ours: list[Any], plain: Forward, arguments: Arguments) -> Any:
        output = plain(**arguments.kwargs)
        self._tally.plain += 1
        with self._learning():
            theirs = [*map(output.get, trace.fields), *arguments.state()]
            is_same = all(_agree(*pair) for pair in zip(ours, theirs, strict=True))
            if not is_same or Arguments(arguments.kwargs).key != arguments.key:
                raise Blocked("a replayed step differs from the model's own")
            trace.is_checked = True
        return output

    @contextmanager
    def _learning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the job goes on with the model's own code
            is_clear = isinstance(error, Blocked)
            obstacle = str(error) if is_clear else f"the step can't be traced: {one_line(error)}"
            self._is_blocked, self._known, self._tally.obstacle = True, _Knowledge([]), obstacle
            self._on_obstacle(obstacle)


def _obstacle(model: nn.Module, parts: list[nn.Module], kwargs: dict[str, Any]) -> str:
    if not is_plain(cache_in(kwargs)):
        return "the step has no plain cache of keys and values"
    if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
        return "the job asks for attentions or hidden states"
    if model.training or torch._C._is_any_autocast_enabled():
        return "the model is in training mode or under autocast"
    if sys.getprofile():
        return "a Python profiler is running"
    if any(has_hooks(part) or "forward" in vars(part) for part in parts):
        return "a layer has hooks, or its forward has been replaced"
    return ""


def _whole(tracer: Tracer, part: nn.Module, run: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return tracer.call(part, args, kwargs, run)


def _random_state(device: torch.device) -> torch.Tensor:
    is_cpu = device.type == "cpu"
    return (
        torch.get_rng_state() if is_cpu else torch.get_device_module(device).get_rng_state(device)
    )


def _agree(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, torch.Tensor) and ours.is_floating_point() and ours.numel()):
        return bool(torch.as_tensor(ours).equal(torch.as_tensor(theirs)))
    bound = _ROUNDINGS * torch.finfo(ours.dtype).eps * theirs.nan_to_num(0, 0, 0).abs().max()
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and torch.allclose(ours, theirs, rtol=0, atol=float(bound), equal_nan=True)
