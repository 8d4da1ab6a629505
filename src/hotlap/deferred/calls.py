"""A model's calls, deferred for as long as that saves work."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotlap.deferred.dispatch import Deferring, give_functions_real_tensors
from hotlap.deferred.evaluation import evaluate, real_rows
from hotlap.deferred.nodes import Needs, RowWise
from hotlap.deferred.tape import Tape, why_not_now
from hotlap.deferred.tensor import Deferred, fill
from hotlap.pytorch.calls import Forward, is_compiled_module
from hotlap.pytorch.tensors import map_tensors, tensors_in

# A call must leave out this share of the work to pay for deferring it.
_LEAST_SAVING = 0.05
# After this many calls in a row that didn't, ever more of the next ones run as written.
_PATIENCE, _LONGEST_PAUSE = 3, 256
# A loop holds the last call's outputs during the next. One that is held for longer is being kept.
_OPEN_CALLS = 2


@dataclass
class Tally:
    calls: int = 0
    written_work: int = 0
    done_work: int = 0
    written_logits: int = 0
    done_logits: int = 0
    fused_attentions: int = 0
    obstacle: str = ""

    @property
    def saved(self) -> float:
        return 1 - self.done_work / self.written_work if self.written_work else 0.0

    def add(self, tape: Tape) -> None:
        for name, value in vars(self).items():
            if name not in ("calls", "obstacle"):
                setattr(self, name, value + getattr(tape, name))
        self.calls, self.obstacle = self.calls + 1, tape.hazard or self.obstacle or tape.obstacle


@dataclass
class _Record:
    """Of the calls of one kind, such as those for validation."""

    misses: int = 0
    pause: int = 0


class DeferredCalls:
    def __init__(
        self,
        forward: Forward,
        model: nn.Module,
        new_tape: Callable[[], Tape],
        tally: Tally,
        is_counted: Callable[[], bool] = lambda: True,
        on_giving_way: Callable[[str], None] = lambda reason: None,
        reads_outputs: bool = False,
    ) -> None:
        """With `reads_outputs`, the outputs are the job's product even if nothing looks at them."""
        give_functions_real_tensors()
        self._forward, self._new_tape, self._tally = forward, new_tape, tally
        self._is_counted, self._on_giving_way = is_counted, on_giving_way
        self._reads_outputs, self._model = reads_outputs, model
        self._encoders = [each for each in model.modules() if getattr(each, "use_nested_tensor", 0)]
        self._hazard = _hazard_in(model)
        self._records: dict[object, _Record] = {}
        self._recent: deque[tuple[Tape, _Record | None]] = deque()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._forward(*args, **kwargs)
        self.settle(_OPEN_CALLS - 1)
        kind = getattr(self._model, "training", False), torch.is_grad_enabled()
        record = self._records.setdefault(kind, _Record())
        if obstacle := self._hazard or why_not_now() or self._skips_padding_itself():
            self._tally.obstacle = self._tally.obstacle or obstacle
            return self._forward(*args, **kwargs)
        if record.pause and self._is_counted():
            record.pause -= 1
            return self._forward(*args, **kwargs)
        tape = self._new_tape()
        self._recent.append((tape, record if self._is_counted() else None))
        try:
            with Deferring(tape):
                output = self._forward(*args, **kwargs)
            with torch._C.DisableTorchFunction():
                return self._handed_over(output, tape)
        finally:
            tape.is_open = False

    def settle(self, leave: int = 0) -> None:
        """Compute what the job still holds of earlier calls, so that their graphs can go."""
        while len(self._recent) > leave:
            tape, record = self._recent.popleft()
            with torch._C.DisableTorchFunction():
                families = list(tape.families)
                kept = [each for family in families for each in family.living()]
                fill(kept)
                for family in families:
                    family.close()
                for each in kept:
                    del each.ref
            if record:
                self._tally.add(tape)
                self._judge(tape, record)
            self._hazard = self._hazard or tape.hazard

    def unsettled(self) -> list[Tape]:
        return [tape for tape, record in self._recent if record]

    def _judge(self, tape: Tape, record: _Record) -> None:
        pays = tape.fused_attentions or tape.done_work < (1 - _LEAST_SAVING) * tape.written_work
        record.misses = 0 if pays else record.misses + 1
        if record.misses >= _PATIENCE:
            record.pause = min(2 ** min(record.misses, 16), _LONGEST_PAUSE)
        if reason := tape.hazard or (record.misses == _PATIENCE and tape.obstacle):
            self._on_giving_way(reason)

    def _skips_padding_itself(self) -> str:
        """It then gives zeros at padded positions, and a function mode would turn that off."""
        is_nested = any(not each.training for each in self._encoders)
        return "nn.TransformerEncoder packs its own batches in evaluation" * is_nested

    def _handed_over(self, output: Any, tape: Tape) -> Any:
        """The call does its work now, but for padding and logits, which wait to be read."""
        pending = [t for t in tensors_in(output) if isinstance(t, Deferred)]
        if not pending:
            return output
        if self._reads_outputs or not tape.has_loss:
            evaluate(self._likely_read([each for each in pending if not each.family.is_complete]))

        def plain_if_computed(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, Deferred):
                return tensor
            if tensor.family.is_complete:
                return tensor.real_tensor()
            node, need = tensor.family.ref.needs()  # type: ignore[union-attr]
            # The gradient of one that was read in the call can be found only from its node.
            is_read = tensor.requires_grad and tensor.lineage[-1].count
            return tensor if is_read or node.missing(need).any() else tensor.real_tensor(True)

        return map_tensors(plain_if_computed, output)

    def _likely_read(self, outputs: list[Deferred]) -> Needs:
        real, needs = real_rows(each.ref.node for each in outputs), []
        for node, need in (each.ref.needs() for each in outputs):
            need, first = need & real[node], (node, need & real[node])
            while isinstance(node, RowWise) and node.sources and not self._reads_outputs:
                is_logits = node.is_output_layer
                if not (is_logits or (len(node.sources) == 1 and not node.work)):
                    break
                node, need = node.sources[0].needs(need)
                if is_logits:
                    first = node, need
                    break
            needs.append(first)
        return needs


def _hazard_in(model: nn.Module) -> str:
    for part in model.modules():
        if is_compiled_module(part) or isinstance(part, torch.jit.ScriptModule):
            return "the job has compiled the model, or a part of it"
        if getattr(part, "find_unused_parameters", False):
            return "DistributedDataParallel looks for unused parameters in the outputs' graph"
    return ""
