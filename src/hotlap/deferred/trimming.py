"""Calling a model on batches with their padding cut off, which suits any backend.

Nothing here sees inside the model. So its own code first runs with and without the padding, and
must give the same outputs and gradients. That is repeated ever more rarely, and for new arguments.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hotlap.deferred import cuts
from hotlap.deferred.calls import Calls, Setup
from hotlap.deferred.cuts import Axes, Piece
from hotlap.deferred.layout import matrix
from hotlap.deferred.nodes import Node, Plan, Ref, RowMask, index_on
from hotlap.deferred.tape import Tape
from hotlap.deferred.tensor import Deferred, made_real
from hotlap.errors import HotlapError
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.calls import Forward, calling, has_hooks, rehearsing
from hotlap.pytorch.closeness import distance, least_exact_bound, output_error, size
from hotlap.pytorch.tensors import map_tensors, tensors_in
from hotlap.pytorch.weight_watch import copy_on_write

# One more call costs about as much as this many positions.
_CALL_POSITIONS = {"cpu": 64, "cuda": 4096}
_MOST_KINDS = 16
# The calls of a kind that are compared: the first, and then each time this many times as far on.
_COMPARED_EVERY = 64
_GRADIENT_ERROR = 1e-3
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
        self._find_real, self._parts = find_real, list(model.modules())
        # Those that have not been seen to change the results, the fastest first.
        self._ways = [_Way(g, left) for g in (True, False)[not groups :] for left in (True, False)]
        self._calls: Counter[object] = Counter()
        self._axes: dict[object, list[Axes]] = {}
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self._hazard = "DistributedDataParallel must see each call once"

    def _why_not(self) -> str:
        return "the model has hooks, which would see cut batches" * any(map(has_hooks, self._parts))

    def _run(self, tape: Tape, args: Any, kwargs: Any) -> Any:
        call = made_real((args, kwargs))
        found = self._find_real(call) if all(map(cuts.is_stateless, _given(call))) else None
        if found is None or found.all():
            return self._forward(*args, **kwargs)
        real = found.cpu().numpy()
        tape.written_work = tape.done_work = real.size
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

    def _kind_of(self, call: Any, pieces: Sequence[Piece], real: RowMask) -> object:
        options = tuple(each for each in _given(call) if isinstance(each, bool | str | None))
        modes = torch.is_grad_enabled(), tuple(getattr(p, "training", 0) for p in self._parts)
        way = len(pieces) > 1, any(each.start for each in pieces), len(real) > 1
        return tuple(call[1]), options, modes, way, cuts.left_out(call, pieces, real.shape)

    def _compare(self, kind: object, call: Any, pieces: Sequence[Piece], real: RowMask) -> bool:
        self.account.comparisons += 1
        whole, has_state = self._rehearse(map_tensors(torch.clone, call))
        try:
            parts = [self._rehearse(cuts.cut(call, each, real.shape))[0] for each in pieces]
            axes = self._axes[kind] = _axes_of_outputs(whole, parts, pieces, real.shape)
            ours = _joined(parts, pieces, axes, real)
        except Exception:  # it has some other input of the padded size
            return False
        mask = index_on(torch.device("cpu"), real.ravel())
        pairs = zip(_tensors(whole), axes, strict=True)
        expected = [t if a.positions is None else cuts.by_token(t, a)[mask] for t, a in pairs]
        if has_state or output_error(ours, expected) > least_exact_bound(expected):
            return False
        return _have_same_gradients(ours, expected, list(self._model.parameters()))

    def _rehearse(self, call: Any) -> tuple[Any, bool]:
        """The output of the model's own code, and whether that changed a buffer."""
        kind = next(tensors_in(call)).device.type
        before = [
            (each, each._version) for each in self._model.buffers() if not each.is_inference()
        ]
        # A function mode would turn off PyTorch's own ways around padding.
        is_training = any(getattr(part, "training", False) for part in self._parts)
        with rehearsing(self._model), torch.autocast(kind, enabled=False):
            with _WithoutDropout() if is_training else nullcontext():
                output = _call(self._model._call_impl, call)
            return output, any(each._version != version for each, version in before)

    def _in_pieces(
        self, tape: Tape, call: Any, pieces: Sequence[Piece], axes: list[Axes], real: RowMask
    ) -> Any:
        has_positions = any(each.positions is not None for each in axes)
        padded = cache(self._padded_call(tape, call)) if has_positions else None
        outputs = [_call(self._forward, cuts.cut(call, each, real.shape)) for each in pieces]
        results: list[torch.Tensor] = []
        for tensor, each in zip(_joined(outputs, pieces, axes, real), axes, strict=True):
            if padded and each.positions is not None:
                tensor = _deferred(_Cut(tape, tensor, real, padded, len(results), each), real.shape)
            results.append(tensor)
        remaining = iter(results)
        return cuts.map_leaves(lambda _: next(remaining), outputs[0])

    def _padded_call(self, tape: Tape, call: Any) -> Callable[[], list[torch.Tensor]]:
        """What makes this call in full, with the weights and the modes that it has now."""
        model, parts = self._model, self._parts
        named = [*model.named_parameters(), *model.named_buffers()]
        weights = {name: copy_on_write(t) if has_plain_memory(t) else t for name, t in named}
        call, modes = map_tensors(copy_on_write, call), [vars(p).get("training") for p in parts]
        draws = torch.get_rng_state()

        def padded_call() -> list[torch.Tensor]:
            tape.done_work += tape.written_work
            tape.obstacle = "the job reads padded positions"
            now = [vars(part).get("training") for part in parts]
            _set_modes(parts, modes)
            try:
                with calling(model, None), torch.random.fork_rng([]):
                    torch.set_rng_state(draws)
                    if not weights or isinstance(model, torch.jit.ScriptModule):
                        return _tensors(_call(model, call))
                    return _tensors(torch.func.functional_call(model, weights, *call))
            finally:
                _set_modes(parts, now)

        return padded_call


class _Cut(Node):
    """An output that has its real tokens. For any other, the whole call is made again."""

    def __init__(
        self,
        tape: Tape,
        rows: torch.Tensor,
        real: RowMask,
        padded: Callable[[], list[torch.Tensor]],
        index: int,
        axes: Axes,
    ) -> None:
        super().__init__(tape, real.size, rows.device)
        self.store(np.flatnonzero(real), rows)
        self._padded: Any = padded
        self._index, self.axes = index, axes

    def plan(self, need: RowMask) -> Plan:
        def compute() -> torch.Tensor:
            outputs = self._padded()
            if self._index >= len(outputs):
                raise HotlapError("the model has changed since the call whose padding is now read")
            rows = cuts.by_token(outputs[self._index], self.axes)
            return rows[index_on(self.device, need)].to(self.data.dtype)

        return [], compute

    def release_inputs(self) -> None:
        self._padded = None


class _WithoutDropout(TorchFunctionMode):
    """Dropout draws by shape, and would hide whether the padding matters."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in (F.dropout, torch.dropout):
            return args[0]
        attention = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
        if (place := attention.get(func)) and len(args) > place:
            args[place] = 0.0
        elif place:
            kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)


def _deferred(node: _Cut, shape: Sequence[int]) -> Deferred:
    layout = matrix(tuple(shape), tuple(node.data.shape[1:]))
    others = iter(range(2, len(layout.dims)))
    dims = range(len(layout.dims))
    layout = layout.permuted([node.axes.index(d) if d in node.axes else next(others) for d in dims])
    meta = torch.empty(layout.shape, dtype=node.data.dtype, device="meta")
    return Deferred.of(Ref(node, layout), meta, node.data.requires_grad)


def _axes_of_outputs(
    whole: Any, parts: list[Any], pieces: Sequence[Piece], shape: Sequence[int]
) -> list[Axes]:
    """Raises ValueError if the pieces' outputs aren't parts of the whole's."""
    found = []
    for expected, *ours in zip(*map(cuts.leaves_in, [whole, *parts]), strict=True):
        if not isinstance(expected, torch.Tensor):
            if any(each != expected for each in ours):
                raise ValueError
            continue
        samples = [dim for dim, size in enumerate(expected.shape) if size == shape[0]]
        positions = [dim for dim, size in enumerate(expected.shape) if size == shape[1]]
        guesses = [Axes(s, p) for p in (None, *positions) for s in samples if s != p]
        guesses = [Axes()] * (len(pieces) == 1) + guesses
        first, *_ = filter(partial(_fits, expected.shape, ours, pieces), guesses)
        found.append(first)
    return found


def _fits(
    whole: torch.Size, parts: list[torch.Tensor], pieces: Sequence[Piece], axes: Axes
) -> bool:
    for part, piece in zip(parts, pieces, strict=True):
        sizes = {axes.samples: len(piece.samples), axes.positions: piece.end - piece.start}
        if part.shape != tuple(sizes.get(dim, size) for dim, size in enumerate(whole)):
            return False
    return True


def _have_same_gradients(
    ours: list[torch.Tensor], expected: list[torch.Tensor], weights: list[nn.Parameter]
) -> bool:
    """Equal outputs would not show it where a layer starts at zero."""
    chosen = [index for index, each in enumerate(expected) if each.requires_grad]
    weights = [each for each in weights if each.requires_grad]
    if not (chosen and weights):
        return True
    draw = torch.Generator().manual_seed(0)
    slopes = [torch.randn(ours[i].shape, generator=draw).to(ours[i]) for i in chosen]
    found, wanted = (
        torch.autograd.grad([each[i] for i in chosen], weights, slopes, materialize_grads=True)
        for each in (ours, expected)
    )
    bound = max(_GRADIENT_ERROR, least_exact_bound(expected))
    gaps = (distance(a.to_dense(), b.to_dense()) for a, b in zip(found, wanted, strict=True))
    return math.hypot(*gaps) <= bound * math.hypot(*(size(each.to_dense()) for each in wanted))


def _is_due(call: int) -> bool:
    return call == _COMPARED_EVERY ** round(math.log(call, _COMPARED_EVERY))


def _set_modes(parts: list[nn.Module], modes: list[Any]) -> None:
    for part, mode in zip(parts, modes, strict=True):
        if mode is not None:
            vars(part)["training"] = mode


def _joined(
    outputs: list[Any], pieces: Sequence[Piece], axes: list[Axes], real: RowMask
) -> list[torch.Tensor]:
    columns = zip(axes, *map(_tensors, outputs), strict=True)
    return [cuts.joined(parts, pieces, each, real) for each, *parts in columns]


def _given(call: Any) -> list[Any]:
    """An object, such as a cache, is given as it is: the model may write to it."""
    values = [*call[0], *call[1].values()]
    containers = dict | list | tuple
    return [x for v in values for x in (cuts.leaves_in(v) if isinstance(v, containers) else [v])]


def _tensors(output: Any) -> list[torch.Tensor]:
    return [each for each in cuts.leaves_in(output) if isinstance(each, torch.Tensor)]


def _call(forward: Forward, call: Any) -> Any:
    return forward(*call[0], **call[1])
