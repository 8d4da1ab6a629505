"""The outputs of a trimmed call, whose padded positions are computed only if they are read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from hotlap.deferred.layout import matrix
from hotlap.deferred.nodes import Node, Plan, Ref, RowMask, index_on
from hotlap.deferred.tape import Tape
from hotlap.deferred.tensor import Deferred
from hotlap.deferred.trimming import cuts
from hotlap.deferred.trimming.cuts import Axes
from hotlap.deferred.trimming.leaves import tensor_leaves
from hotlap.engines.model_state import ModelState
from hotlap.errors import HotlapError
from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.calls import calling
from hotlap.pytorch.tensors import map_tensors
from hotlap.pytorch.weight_watch import copy_on_write


class Cut(Node):
    """An output that has its real tokens. For any other, the whole call is made again."""

    work = 1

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
        self._index, self._axes = index, axes

    def plan(self, need: RowMask) -> Plan:
        def compute() -> torch.Tensor:
            outputs = self._padded()
            if self._index >= len(outputs):
                raise HotlapError("the model has changed since the call whose padding is now read")
            rows = cuts.by_token(outputs[self._index], self._axes)
            return rows[index_on(self.device, need)].to(self.data.dtype)

        return [], compute

    def release_inputs(self) -> None:
        self._padded = None

    def as_tensor(self, shape: Sequence[int]) -> Deferred:
        layout = matrix(tuple(shape), tuple(self.data.shape[1:]))
        others = iter(range(2, len(layout.dims)))
        dims = range(len(layout.dims))
        layout = layout.permuted(
            [self._axes.index(d) if d in self._axes else next(others) for d in dims]
        )
        meta = torch.empty(layout.shape, dtype=self.data.dtype, device="meta")
        return Deferred.of(Ref(self, layout), meta, self.data.requires_grad)


def padded_call(
    tape: Tape, model: nn.Module, state: ModelState, call: Any
) -> Callable[[], list[torch.Tensor]]:
    """What makes this call in full, with the weights and the attributes that it has now."""
    named = [*model.named_parameters(), *model.named_buffers()]
    weights = {name: copy_on_write(t) if has_plain_memory(t) else t for name, t in named}
    call, draws = map_tensors(copy_on_write, call), torch.get_rng_state()

    def in_full() -> list[torch.Tensor]:
        tape.done_work += tape.written_work
        tape.obstacle = "the job reads padded positions"
        with state.restored(), calling(model, None), torch.random.fork_rng([]):
            torch.set_rng_state(draws)
            if not weights or isinstance(model, torch.jit.ScriptModule):
                return tensor_leaves(model(*call[0], **call[1]))
            return tensor_leaves(torch.func.functional_call(model, weights, *call))

    return in_full
