"""A model's calls, run in a cheaper way for as long as that saves work."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from hotlap.deferred.dispatch import Deferring, give_functions_real_tensors
from hotlap.deferred.evaluation import evaluate, real_rows
from hotlap.deferred.nodes import Needs, Node, RowMask, RowWise
from hotlap.deferred.tape import Savings, Tally, Tape, why_not_now
from hotlap.deferred.tensor import Deferred, fill
from hotlap.pytorch.calls import Forward, is_compiled_module
from hotlap.pytorch.tensors import map_tensors, tensors_in

# A call must leave out this share of the work to pay for deferring it.
_LEAST_SAVING = 0.05
# After this many calls in a row that didn't, ever more of the next ones run as written.
_PATIENCE, _LONGEST_PAUSE = 4, 256


class Setup(NamedTuple):
    savings: Savings
    # False while hotlap itself reads the outputs.
    is_counted: Callable[[], bool] = lambda: True
    on_giving_way: Callable[[str], None] = lambda reason: None
    # The outputs are the job's product, even though nothing looks at them here.
    reads_outputs: bool = False


@dataclass
class _Record:
    """Of the calls of one kind, such as those for validation."""

    misses: int = 0
    pause: int = 0


class Account:
    """What became of a model's calls. It doesn't keep the model alive."""

    def __init__(self) -> None:
        self.calls, self.settled = 0, Tally()
        # The calls that were slow, because they were also made in full.
        self.comparisons = 0
        self.open: deque[tuple[Tape, _Record | None]] = deque()

    def tallies(self) -> list[Tally]:
        return [self.settled, *(tape for tape, record in self.open if record)]


class Calls:
    def __init__(self, forward: Forward, model: nn.Module, setup: Setup) -> None:
        give_functions_real_tensors()
        self._forward, self._model, self._setup = forward, model, setup
        self.account = Account()
        self._hazard, self._thread = "", 0
        self._records: dict[object, _Record] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._forward(*args, **kwargs)
        self._thread = self._thread or threading.get_ident()
        is_nested = bool(self.account.open) and self.account.open[-1][0].is_open
        if is_nested or self._thread != threading.get_ident():
            return self._forward(*args, **kwargs)
        # A loop holds one call's outputs during the next. What it holds for longer, it keeps.
        self.account.calls += 1
        while self.account.open and self.account.open[0][0].call < self.account.calls - 1:
            self._settle(*self.account.open.popleft())
        kind = getattr(self._model, "training", False), torch.is_grad_enabled()
        record = self._records.setdefault(kind, _Record())
        is_counted = self._setup.is_counted()
        if obstacle := self._hazard or why_not_now() or self._why_not_wrapped() or self._why_not():
            self.account.settled.obstacle = self.account.settled.obstacle or obstacle
            return self._forward(*args, **kwargs)
        if record.pause and is_counted:
            record.pause -= 1
            return self._forward(*args, **kwargs)
        tape = Tape(self._setup.savings, self.account.calls)
        self.account.open.append((tape, record if is_counted else None))
        try:
            return self._run(tape, args, kwargs)
        finally:
            tape.close()

    def _run(self, tape: Tape, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _why_not(self) -> str:
        return ""

    def _why_not_wrapped(self) -> str:
        wrappers = self._model, nn.parallel.DistributedDataParallel._active_ddp_module
        looks = any(getattr(each, "find_unused_parameters", False) for each in wrappers)
        return "DistributedDataParallel looks for unused weights in the outputs' graph" * looks

    def _settle(self, tape: Tape, record: _Record | None) -> None:
        """Compute what the job still holds of a call, so that the rest can go."""
        with torch._C.DisableTorchFunction():
            families = list(tape.families)
            fill(each for family in families for each in family.living())
            for family in families:
                family.close()
        if tape.hazard and not self._hazard:
            self._hazard = self.account.settled.obstacle = tape.hazard
            self._setup.on_giving_way(tape.hazard)
        if not record:
            return
        self.account.settled.add(tape)
        saves = tape.done_work < (1 - _LEAST_SAVING) * tape.written_work
        record.misses = (
            0 if saves or tape.fused_attentions or tape.chunked_losses else record.misses + 1
        )
        if record.misses >= _PATIENCE:
            record.pause = min(2 ** min(record.misses - 2, 16), _LONGEST_PAUSE)
        if record.misses == _PATIENCE and tape.obstacle:
            self._setup.on_giving_way(tape.obstacle)


class DeferredCalls(Calls):
    def __init__(self, forward: Forward, model: nn.Module, setup: Setup) -> None:
        super().__init__(forward, model, setup)
        parts = list(model.modules())
        self._encoders = [each for each in parts if getattr(each, "use_nested_tensor", False)]
        if any(is_compiled_module(p) or isinstance(p, torch.jit.ScriptModule) for p in parts):
            self._hazard = "the job has compiled the model, or a part of it"

    def _why_not(self) -> str:
        # It then gives zeros at padded positions, and any function mode would turn that off.
        is_nested = any(not each.training for each in self._encoders)
        return "nn.TransformerEncoder packs its own batches in evaluation" * is_nested

    def _run(self, tape: Tape, args: Any, kwargs: Any) -> Any:
        with Deferring(tape):
            output = self._forward(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            pending = [each for each in tensors_in(output) if isinstance(each, Deferred)]
            if not pending:
                return output
            # The call does its work now. Only padding and logits wait to be read.
            if self._setup.reads_outputs or not tape.has_loss:
                evaluate(self._likely_read([t for t in pending if not t.family.is_complete]))
            return map_tensors(_plain_if_computed, output)

    def _likely_read(self, outputs: list[Deferred]) -> Needs:
        real = real_rows(each.ref.node for each in outputs)
        needs = [(node, need & real[node]) for node, need in (t.ref.needs() for t in outputs)]
        if self._setup.reads_outputs or not self._setup.savings.logits:
            return needs
        return [_before_logits(*each) or each for each in needs]


def _before_logits(node: Node, need: RowMask) -> tuple[Node, RowMask] | None:
    """The input of the output layer, if this is that layer or a cheap function of it alone."""
    while isinstance(node, RowWise) and node.sources:
        if node.is_output_layer:
            return node.sources[0].needs(need)
        if node.work or any(each.node.sources for each in node.sources[1:]):
            return None
        node, need = node.sources[0].needs(need)
    return None


def _plain_if_computed(tensor: torch.Tensor) -> torch.Tensor:
    # The gradient of one that the model itself has read can be found only from its node.
    if not isinstance(tensor, Deferred) or (tensor.requires_grad and tensor.lineage[-1].bypassing):
        return tensor
    if not tensor.family.is_complete:
        assert tensor.family.ref
        node, need = tensor.family.ref.needs()
        if node.missing(need).any():
            return tensor
    return tensor.real_tensor(in_full=True)
