"""Logging who is running: phases, module calls, functional calls and autograd nodes.

The log is kept as cheap as can be, and `call_tree` makes sense of it afterwards. What a *stamp* is
depends on the pass: a time, a CUDA event, running counts, or a mark in torch.profiler's trace.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import nn
from torch._C import _get_function_stack_at as _mode_at
from torch._C import _len_torch_function_stack as _modes
from torch._C import _pop_torch_function_stack as _pop_mode
from torch._C import _push_on_torch_function_stack as _push_mode
from torch.autograd import _get_sequence_nr as _next_node  # type: ignore[attr-defined]
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function

from hotlap.generation.hooks import is_generating
from hotlap.profiling.sites import Site
from hotlap.profiling.thinning import Thinning
from hotlap.pytorch.calls import REPLACES, Forward, calling, get_call, has_hooks
from hotlap.pytorch.tensors import tensors_in
from hotlap.runners.stepper import STEP_START, Stepper
from hotlap.scripts.direct_calls import still_redirected

# Each event is (kind, who, stamp, the number of the next autograd node).
PHASE, ENTER, EXIT, NODE, PAUSE = range(5)
Event: TypeAlias = tuple[int, Any, Any, int]
Shapes: TypeAlias = list[list[int]]
_SKIPPING = "skipping"

# In evaluation these have a fused path, which they give up if anything watches their functions.
_FUSING = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
# These keep their underscores: `float(x)` is not `x.float()`.
CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__")
# Questions about a tensor, which do no work.
_QUERIES = frozenset(
    [
        "get",
        "set",
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "len",
        "stride",
        "element_size",
        "data_ptr",
        "hash",
        "storage_offset",
        "untyped_storage",
        "register_hook",
        "set_grad_enabled",
        "repr",
        "format",
    ]
)


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        runner: Stepper,
        sites: list[Site],
        stamp: Callable[[], Any],
        shapes: bool = False,
        thinning: Thinning | None = None,
    ) -> None:
        self._thinning = thinning
        # Within an outermost call: whether it began inside `generate`.
        self._within: bool | None = None
        self.events: list[Event] = []
        # By the index of a call's ENTER event: the shapes that went in and came out.
        self.shapes: dict[int, tuple[Shapes, Shapes]] = {}
        self._runner, self._stamp, self._wants_shapes = runner, stamp, shapes
        self._phase, self._step_start, self._depth = "other", 0, 0
        self._names: dict[Any, str | None] = {}
        self._handles: list[Any] = []
        self._next_node = _next_node if runner.mode == "train" else int
        self._wrappers = {site.module: self._wrappers_for(site) for site in sites}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Log the steps that run in the block. Afterwards the model is as it was."""
        runner = self._runner
        self.events.clear()
        self._step_start = 0
        with ExitStack() as stack:
            for module, (call, forward) in self._wrappers.items():
                stack.enter_context(calling(module, call))
                if forward:
                    own = vars(module)
                    stack.callback(_restore_forward, own, own.get("forward"))
                    own["forward"] = forward
            stack.callback(setattr, F, "handle_torch_function", handle_torch_function)
            vars(F)["handle_torch_function"] = self._handle_functional
            stack.enter_context(runner.observed(self._on_phase, self._on_loss))
            stack.callback(self._on_phase, "other")
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        try:
            name = self._names[func]
        except KeyError:
            name = self._names[func] = _function_name(func)
        if name is None:
            return func(*args, **kwargs)
        if self._wants_shapes:
            func = self._noting_shapes(func)
        self.events.append((ENTER, name, self._stamp(), self._next_node()))
        try:
            return func(*args, **kwargs)
        finally:
            self.events.append((EXIT, None, self._stamp(), self._next_node()))

    def _handle_functional(self, func: Any, relevant: Any, *args: Any, **kwargs: Any) -> Any:
        """As PyTorch's `handle_torch_function`, which costs more than a small `F.relu` does."""
        if is_dynamo_compiling() or _modes() != 1 or _mode_at(0) is not self:
            return handle_torch_function(func, relevant, *args, **kwargs)
        _pop_mode()
        try:
            return self.__torch_function__(func, (), args, kwargs)
        finally:
            _push_mode(self)

    def _wrappers_for(self, site: Site) -> tuple[Forward, Forward | None]:
        """One for `module(...)`, and one for direct calls of `module.forward`."""
        module = site.module
        if site.block or has_hooks(module):
            return self._wrapper(site, get_call(module)), None
        direct = self._wrapper(site, module.forward)
        direct.__wrapped__ = module.forward  # type: ignore[attr-defined]
        setattr(direct, REPLACES, vars(module).get("forward"))
        # With no hooks to run, `Module.__call__` only looks for them. Taking its place pays for
        # most of the wrapper. A recipe's own call stays, and reaches the wrapper through `forward`.
        call = direct if get_call(module) == module._call_impl else get_call(module)
        return call, still_redirected(module, direct)

    def _wrapper(self, site: Site, inner: Forward) -> Forward:
        stamp, log, next_node, silent = (
            self._stamp,
            self.events.append,
            self._next_node,
            _is_silent(site),
        )
        plain, inner = inner, self._noting_shapes(inner) if self._wants_shapes else inner

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return inner(*args, **kwargs)
            if self._phase != "forward":
                return self._recomputed(site, inner, args, kwargs)
            muted = silent and _modes() and _pop_mode()
            if muted and muted is not self:  # the user's own mode is on top, and must stay
                _push_mode(muted)
                muted = False
            log((ENTER, site, stamp(), next_node()))
            try:
                return inner(*args, **kwargs)
            finally:
                log((EXIT, None, stamp(), next_node()))
                if muted:
                    _push_mode(self)

        return self._thinned(site, wrapper, plain, self._thinning) if self._thinning else wrapper

    def _thinned(self, site: Site, wrapper: Forward, plain: Forward, thinning: Thinning) -> Forward:
        def thinned(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._phase == _SKIPPING:
                return plain(*args, **kwargs)
            if self._phase != "forward" or self._within == is_generating():
                return wrapper(*args, **kwargs)
            with ExitStack() as stack:
                stack.callback(setattr, self, "_within", self._within)
                self._within = is_generating()
                if recorded := thinning.recorded(site, args, kwargs, len(self.events)):
                    stack.callback(lambda: setattr(recorded, "end", len(self.events) - 1))
                    return wrapper(*args, **kwargs)
                stack.callback(setattr, self, "_phase", self._phase)
                self._phase = _SKIPPING
                if _modes() and _mode_at(_modes() - 1) is self:
                    stack.callback(_push_mode, _pop_mode())
                stack.enter_context(thinning.unwatched())
                return plain(*args, **kwargs)

        return thinned

    def _recomputed(self, site: Site, inner: Forward, args: Any, kwargs: Any) -> Any:
        """A call outside the forward phase: in the backward pass, activation checkpointing."""
        if self._phase != "backward":
            return inner(*args, **kwargs)
        start = len(self.events)
        self.events.append((ENTER, site, self._stamp(), self._next_node()))
        self._depth += 1
        try:
            result = inner(*args, **kwargs)
        finally:
            self._depth -= 1
            self.events.append((EXIT, None, self._stamp(), self._next_node()))
        if not self._depth:  # the reentrant kind goes backward through this new graph
            self._watch_graph(tensors_in(result), start)
        return result

    def _on_phase(self, phase: str) -> None:
        if self._phase == "forward":
            _pop_mode()
        self.events.append((PHASE, phase, self._stamp(), self._next_node()))
        if self._phase == "backward":
            while self._handles:
                self._handles.pop().remove()
        self._phase = phase
        if phase == STEP_START:
            self._step_start = len(self.events) - 1
        if phase == "forward":
            _push_mode(self)

    def _on_loss(self, loss: torch.Tensor) -> None:
        self._watch_graph([loss], self._step_start)

    def _watch_graph(self, outputs: Iterable[torch.Tensor], start: int) -> None:
        """Have each autograd node made since event `start` log the event that it was made after.

        Autograd numbers its nodes as it makes them, so this needs nothing of the outputs' types,
        and works with in-place operations, where module backward hooks fail.
        """
        events, stamp = self.events, self._stamp
        numbers = _node_numbers(events[start:])
        events.append((PAUSE, True, stamp(), numbers[-1]))
        pending: list[tuple[Any, int]] = [(output.grad_fn, start) for output in outputs]
        seen = set()
        while pending:
            node, made_after = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if not hasattr(node, "variable"):  # a gradient's accumulator goes with its user
                if node._sequence_nr() < numbers[0]:
                    continue
                made_after = start + bisect.bisect_right(numbers, node._sequence_nr()) - 1
            # A node may outlive this backward pass: a leaf's does, and any in a retained graph.
            self._handles.append(
                node.register_hook(
                    lambda _, __, at=made_after: events.append((NODE, at, stamp(), _next_node()))
                )
            )
            pending += [(following, made_after) for following, _ in node.next_functions]
        events.append((PAUSE, False, stamp(), numbers[-1]))

    def _noting_shapes(self, inner: Forward) -> Forward:
        def noting(*args: Any, **kwargs: Any) -> Any:
            start = len(self.events) - 1
            result = inner(*args, **kwargs)
            with torch._C.DisableTorchFunction():
                self.shapes[start] = (_shapes((args, kwargs)), _shapes(result))
            return result

        return noting


def _node_numbers(events: list[Event]) -> list[int]:
    """Ascending, although a GPU's backward pass runs in a thread that numbers nodes on its own."""
    numbers: list[int] = []
    in_backward = False
    for kind, who, _, number in events:
        numbers.append(numbers[-1] if in_backward and kind != PHASE else number)
        in_backward = who == "backward" if kind == PHASE else in_backward
    return numbers


def _shapes(tree: Any) -> Shapes:
    return [list(tensor.shape) for tensor in tensors_in(tree) if not tensor.is_nested][:8]


def _is_silent(site: Site) -> bool:
    """Whether the functions that a module calls get no rows: a standard layer is one row."""
    module = site.module
    if site.block or (isinstance(module, _FUSING) and not module.training):
        return True
    return str(type(module).forward.__module__).startswith("torch.nn.") and not module._modules


def _restore_forward(own: dict[str, Any], before: Forward | None) -> None:
    own["forward"] = before
    if before is None:
        del own["forward"]


def _function_name(func: Any) -> str | None:
    name = getattr(func, "__name__", "call").partition(".")[0]
    if name in CONVERSIONS:
        return name
    if name.startswith(("__i", "__r")) and hasattr(torch.Tensor, f"__{name[3:]}"):
        name = name[3:]  # `x += y` and `1 + x` are both an add
    name = name.strip("_")
    return None if name in _QUERIES or name.startswith(("is_", "record_function")) else name
