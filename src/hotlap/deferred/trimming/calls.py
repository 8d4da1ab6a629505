"""A model's calls, each made in pieces once that has been seen to change nothing.

Nothing here sees inside the model. So its own code first runs with and without the padding, and
must give the same outputs and gradients. That is repeated ever more rarely, and for new arguments.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from hotlap.deferred.calls import Calls, Setup
from hotlap.deferred.nodes import RowMask, index_on
from hotlap.deferred.tape import Tape
from hotlap.deferred.tensor import made_real
from hotlap.deferred.trimming import cuts
from hotlap.deferred.trimming.comparing import axes_of_outputs, have_same_gradients, rehearse
from hotlap.deferred.trimming.cuts import Axes, Piece
from hotlap.deferred.trimming.leaves import given_values, is_stateless, map_leaves, tensor_leaves
from hotlap.deferred.trimming.outputs import Cut, padded_call
from hotlap.engines.model_state import ModelState
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.closeness import least_exact_bound, output_error
from hotlap.pytorch.tensors import map_tensors

# One more call costs about as much as this many positions.
_CALL_POSITIONS = {"cpu": 64, "cuda": 4096}
_MOST_KINDS = 16
# The calls of a kind that are compared: the first, and then each time this many times as far on.
_COMPARED_EVERY = 64
_DIFFERS = "the model's results depend on its padding"


class _Way(NamedTuple):
    groups: bool
    trims_left: bool


class TrimmedCalls(Calls):
    def __init__(
        self,
        forward: Forward,
        model: nn.Module,
        setup: Setup,
        find_real: Callable[[Any], torch.Tensor | None],
        groups: bool,
    ) -> None:
        super().__init__(forward, model, setup)
        self._find_real, self._state = find_real, ModelState(model, weights=False)
        # Whether a call has been seen to leave the model as it is, and how many in a row didn't.
        self._is_watched, self._changing_calls = False, 0
        # Those that have not been seen to change the results, the fastest first.
        self._ways = [_Way(g, left) for g in (True, False)[not groups :] for left in (True, False)]
        self._calls: Counter[object] = Counter()
        self._axes: dict[object, list[Axes]] = {}
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self._hazard = "DistributedDataParallel must see each call once"

    def _why_not(self) -> str:
        if not self._state.holds():
            self._state, self._is_watched = ModelState(self._model, weights=False), False
            self._calls.clear()
        return "the model has hooks, which would see cut batches" * self._state.has_hooks()

    def _run(self, tape: Tape, args: Any, kwargs: Any) -> Any:
        call = made_real((args, kwargs))
        found = self._find_real(call) if all(map(is_stateless, given_values(call))) else None
        if found is None or found.all():
            return self._forward(*args, **kwargs)
        real = found.cpu().numpy()
        tape.written_work = tape.done_work = real.size
        if not self._is_watched:
            return self._watched(tape, call)
        while self._ways:
            way = self._ways[0]
            cost = _CALL_POSITIONS.get(found.device.type, math.inf) if way.groups else math.inf
            pieces = cuts.pieces_of(real, way.trims_left, cost)
            if (positions := sum(each.positions for each in pieces)) == real.size:
                break
            kind = self._kind_of(call, pieces, real)
            if kind not in self._calls and len(self._calls) == _MOST_KINDS:
                break
            self._calls[kind] += 1
            if _is_due(self._calls[kind]) and not self._compare(kind, call, pieces, real):
                self._calls[kind] -= 1
                self._ways.pop(0)
                tape.obstacle = _DIFFERS
                continue
            tape.done_work, tape.obstacle = positions, ""
            return self._in_pieces(tape, call, pieces, self._axes[kind], real)
        if not self._ways:
            tape.hazard = _DIFFERS
        return self._forward(*args, **kwargs)

    def _watched(self, tape: Tape, call: Any) -> Any:
        """A model that keeps or counts anything must see each batch once, and whole."""
        self.account.comparisons += 1
        buffers = [each for each in self._model.buffers() if not each.is_inference()]
        versions = [each._version for each in buffers]
        output = _call(self._model._call_impl, call)
        self._is_watched = self._state.holds() and versions == [each._version for each in buffers]
        self._changing_calls = 0 if self._is_watched else self._changing_calls + 1
        if self._changing_calls > 1:  # the first may only have filled a cache
            tape.hazard = "each call changes the model's attributes or buffers"
        return output

    def _kind_of(self, call: Any, pieces: Sequence[Piece], real: RowMask) -> object:
        options = tuple(each for each in given_values(call) if isinstance(each, bool | str | None))
        way = len(pieces) > 1, any(each.start for each in pieces), len(real) > 1
        left_out = cuts.left_out(call, pieces, real.shape)
        return tuple(call[1]), options, torch.is_grad_enabled(), way, left_out

    def _compare(self, kind: object, call: Any, pieces: Sequence[Piece], real: RowMask) -> bool:
        self.account.comparisons += 1
        whole = rehearse(self._model, map_tensors(torch.clone, call))
        try:
            parts = [rehearse(self._model, cuts.cut(call, each, real.shape)) for each in pieces]
            axes = self._axes[kind] = axes_of_outputs(whole, parts, pieces, real.shape)
            ours = cuts.joined(parts, pieces, axes, real)
        except Exception:  # it has some other input of the padded size
            return False
        mask = index_on(torch.device("cpu"), real.ravel())
        pairs = zip(tensor_leaves(whole), axes, strict=True)
        expected = [t if a.positions is None else cuts.by_token(t, a)[mask] for t, a in pairs]
        if not self._state.holds() or output_error(ours, expected) > least_exact_bound(expected):
            return False
        return have_same_gradients(ours, expected, list(self._model.parameters()))

    def _in_pieces(
        self, tape: Tape, call: Any, pieces: Sequence[Piece], axes: list[Axes], real: RowMask
    ) -> Any:
        has_positions = any(each.positions is not None for each in axes)
        padded = cache(padded_call(tape, self._model, self._state, call)) if has_positions else None
        outputs = [_call(self._forward, cuts.cut(call, each, real.shape)) for each in pieces]
        results: list[torch.Tensor] = []
        for tensor, each in zip(cuts.joined(outputs, pieces, axes, real), axes, strict=True):
            if padded and each.positions is not None:
                tensor = Cut(tape, tensor, real, padded, len(results), each).as_tensor(real.shape)
            results.append(tensor)
        remaining = iter(results)
        return map_leaves(lambda _: next(remaining), outputs[0])


def _is_due(call: int) -> bool:
    return call == _COMPARED_EVERY ** round(math.log(call, _COMPARED_EVERY))


def _call(forward: Forward, call: Any) -> Any:
    return forward(*call[0], **call[1])
