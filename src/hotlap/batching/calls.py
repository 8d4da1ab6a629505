"""A model's calls on single samples, answered from one call on all those that were read ahead."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from hotlap.batching.reading import Sample, Window
from hotlap.data.batches import Call
from hotlap.engines.model_state import ModelState
from hotlap.engines.signature import WrongCall, outline
from hotlap.machine import devices
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.calls import Forward, autocast_dtype
from hotlap.pytorch.closeness import output_error
from hotlap.pytorch.tensors import map_tensors, snapshot, tensors_in, with_tensors

# One row of each batch is also computed alone, so a smaller batch can't gain.
_FEWEST_SAMPLES = 3
# The first answers are only compared with the model's own.
PROVING_CALLS = 16
# It stops after this many unused answers in a row. A change to the model counts as several.
_MOST_MISSES, _MISSES_IN_A_CHANGE = 64, 8


@dataclass
class Tally:
    calls: int = 0
    answered: int = 0
    # Rows that were also computed alone, and the largest relative difference.
    compared: int = 0
    error: float = 0.0
    # Why the last call that could not be batched could not.
    obstacle: str = ""


class _Answer(NamedTuple):
    # Who made it, under which settings and for which plain arguments.
    setting: object
    inputs: list[torch.Tensor]
    output: Any


class BatchedCalls:
    def __init__(
        self,
        forward: Forward,
        model: nn.Module,
        window: Window,
        tally: Tally,
        bound: Callable[[list[torch.Tensor]], float],
    ) -> None:
        """`bound` gives the relative error that rounding may cause in these outputs."""
        self._forward, self._model, self._bound = forward, model, bound
        self._window, self._tally = window, tally
        self._state: ModelState | None = None
        self._thread, self._misses = threading.get_ident(), 0
        self._unproven, self._is_retired = PROVING_CALLS, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        window, call = self._window, Call(args, kwargs)
        if (sample := window.current) is None or threading.get_ident() != self._thread:
            return self._forward(*args, **kwargs)
        self._tally.calls += 1
        answer = sample.answers.pop(id(self), None)
        if self._misses > _MOST_MISSES:
            self._retire("the model or its arguments keep changing from one sample to the next")
        if self._is_retired or (window.obstacle and not answer):
            return self._forward(*args, **kwargs)
        try:
            setting = self._setting(call)
            places = None if answer and _fits(answer, setting, call) else _places(call, sample)
        except WrongCall as error:
            self._tally.obstacle, self._misses = str(error), self._misses + bool(answer)
            return self._forward(*args, **kwargs)
        window.is_wanted = True
        if places is not None:
            self._misses += bool(answer)
            return self._with_upcoming(call, setting, places, sample)
        self._misses = 0
        if self._unproven:  # in its turn, which also shows if the model reads a global that changed
            self._unproven -= 1
            self._agrees(answer.output, output := self._forward(*args, **kwargs))
            return output
        self._tally.answered += 1
        return answer.output

    def _setting(self, call: Call) -> object:
        """Raises WrongCall where a call can't be made at another time."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise WrongCall("the model is being traced")
        if torch.is_grad_enabled():
            raise WrongCall("gradients are enabled (call the model under torch.no_grad())")
        state = self._state
        if state is None or not state.holds() or state.weights.change():
            state = self._state = ModelState(self._model, weights=True)
            state.watch_all_weights()
            self._misses += _MISSES_IN_A_CHANGE
        if state.has_hooks():
            raise WrongCall("the model has hooks")
        if reason := state.weights.obstacle():
            raise WrongCall(reason)
        if not state.is_watchable:
            raise WrongCall("it has special tensors")
        kind = next((each.device.type for each in tensors_in(call)), "cpu")
        autocast = autocast_dtype(kind)
        return state, outline(call), torch.is_inference_mode_enabled(), autocast

    def _with_upcoming(self, call: Call, setting: object, places: list[int], sample: Sample) -> Any:
        """The sample's own output is computed alone, and is what the batch is held to."""
        window, given = self._window, [each.clone() for each in tensors_in(call)]
        shapes = _shapes(sample)
        others = [s for s in window.upcoming if id(self) not in s.answers and _shapes(s) == shapes]
        if len(others) + 1 < _FEWEST_SAMPLES:
            self._tally.obstacle = self._tally.obstacle or "too few samples in a row have one shape"
            return self._forward(*call.args, **call.kwargs)
        draws = devices.rng_state(given[0].device)
        output = self._forward(*call.args, **call.kwargs)
        assert self._state
        if not self._state.holds() or self._state.weights.change():
            return output  # it may only have filled a cache, so the next call tries again
        if devices.rng_state(given[0].device) != draws:
            self._retire("the model draws random numbers")
        elif not all(map(torch.equal, given, tensors_in(call))):
            self._retire("the model changes its arguments in place")
        else:
            inputs = [_inputs_for(each, places, given) for each in others]
            outputs = self._together(call, [given, *inputs], output)
            for each, *answer in zip(others, inputs, outputs[1:], strict=False):
                each.answers[id(self)] = _Answer(setting, *answer)
        return output

    def _together(self, call: Call, inputs: list[list[torch.Tensor]], first: Any) -> list[Any]:
        """The output for each of these inputs; none if the first is not what it was alone."""
        try:
            args, kwargs = with_tensors(call, map(torch.cat, zip(*inputs, strict=True)))
            whole = self._forward(*args, **kwargs)
            is_whole = outline(whole) == outline(first) and _has_rows(whole, len(inputs))
        except Exception:  # if a sample is at fault, the error comes again in its turn
            is_whole = False
        if not is_whole:
            self._retire("the model doesn't take a batch, or doesn't return a row for each sample")
            return []
        rows = [_row(whole, index) for index in range(len(inputs))]
        return rows if self._agrees(rows[0], first) else []

    def _agrees(self, row: Any, alone: Any) -> bool:
        found, expected = (list(tensors_in(snapshot(each))) for each in (row, alone))
        if not (error := output_error(found, expected)) <= self._bound(expected):
            self._retire("the model gives a sample another result in a batch than alone")
            return False
        self._tally.compared += 1
        self._tally.error = max(self._tally.error, error)
        return True

    def _retire(self, reason: str) -> None:
        self._is_retired, self._state, self._misses = True, None, 0
        self._tally.obstacle = reason
        self._window.on_giving_way(reason)


def _fits(answer: _Answer, setting: object, call: Call) -> bool:
    return answer.setting == setting and all(map(torch.equal, answer.inputs, tensors_in(call)))


def _places(call: Call, sample: Sample) -> list[int]:
    """Which of the sample's tensors each of the call's is, though moved, cast or reshaped."""
    own, found = list(tensors_in(sample.batch)), list[int]()
    for tensor in tensors_in(call):
        fitting = (
            place
            for place, each in enumerate(own)
            if has_plain_memory(each)
            and each.numel() == tensor.numel()
            and _like(each, tensor).equal(tensor)
        )
        # Of two that are equal by chance, such as a mask and its labels, each is taken once.
        place = min(fitting, key=found.count, default=None)
        if place is None or tensor.shape[:1] != (1,):
            raise WrongCall("the model isn't given the loader's sample as it is")
        found.append(place)
    if not found:
        raise WrongCall("the model is given no tensor")
    return found


def _inputs_for(
    sample: Sample, places: Sequence[int], likes: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Copies, since the loop may write to the sample before it calls the model."""
    own = list(tensors_in(sample.batch))
    return [_like(own[place], like).clone() for place, like in zip(places, likes, strict=True)]


def _like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor.to(like.device, like.dtype).reshape(like.shape)


def _shapes(sample: Sample) -> list[torch.Size | None]:
    return [each.shape if has_plain_memory(each) else None for each in tensors_in(sample.batch)]


def _has_rows(output: Any, count: int) -> bool:
    return {each.shape[:1] for each in tensors_in(output)} == {(count,)}


def _row(output: Any, index: int) -> Any:
    return map_tensors(lambda tensor: tensor[index : index + 1].clone(), output)
