"""What captured work has in common: its fixed inputs, and comparing it with the plain code."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from hotlap.data.batches import Call
from hotlap.graphs.blame import Blocked
from hotlap.machine import cuda_graphs
from hotlap.pytorch.closeness import distance, size
from hotlap.pytorch.tensors import map_tensors, tensors_in

# Of each tensor, this many elements are compared, and its norm.
_SAMPLED = 4096
# Some kernels add in any order, so two plain runs differ. A replay may be this much further off.
_NOISE_MARGIN, _FLOOR = 10, 0.01

# Outputs and gradients, by what they are called in a message.
Results = dict[str, Sequence[torch.Tensor | None]]


class Capture:
    def __init__(self, call: Call, written: list[torch.Tensor], device: torch.device) -> None:
        """`written` are the tensors that the work changes in place."""
        gc.collect()  # a model that is gone may still hold its graphs' memory
        self.written, self.device = written, device
        self.call: Call = map_tensors(
            lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), call
        )
        self._inputs = [tensor.data for tensor in tensors_in(self.call)]
        self.fillings = 0

    def run(self, call: Call) -> Any:
        """Replay it for real."""
        raise NotImplementedError

    def plain_results(self) -> Results:
        """Of the plain code, on the fixed inputs."""
        raise NotImplementedError

    def replayed_results(self) -> Results:
        raise NotImplementedError

    def is_in_use(self) -> bool:
        """Whether a replay now would overwrite something that is still needed."""
        return False

    def fill(self, call: Call) -> None:
        self.fillings += 1
        for fixed, tensor in zip(self._inputs, tensors_in(call), strict=True):
            fixed.copy_(tensor.detach())

    def rehearse(self) -> None:
        """Whatever is set up at first use must not be set up inside the capture."""
        stream = cuda_graphs.on_capture_stream(self.device)
        with stream, self.undone(), cuda_graphs.as_if_capturing():
            self.plain_results()

    def compare(self, call: Call) -> None:
        """Raise Blocked unless a replay does what the plain code does, from the same state."""
        self.fill(call)
        with cuda_graphs.as_if_capturing():
            expected, again = self._outcome(self.plain_results), self._outcome(self.plain_results)
        for what, ours in self._outcome(self.replayed_results).items():
            # Some gradients are zero but for rounding, such as a bias's before batch norm.
            typical = math.hypot(*map(size, expected[what])) / math.sqrt(len(ours) or 1)
            for found, wanted, repeated in zip(ours, expected[what], again[what], strict=True):
                allowed = _NOISE_MARGIN * distance(repeated, wanted) + _FLOOR * size(wanted)
                if distance(found, wanted) > allowed + _FLOOR**2 * typical:
                    raise Blocked(f"a replay gave other {what} than the plain code")

    @contextmanager
    def undone(self) -> Iterator[list[torch.Tensor]]:
        """Afterwards the weights, buffers and random generator are as they were."""
        before = [tensor.clone() for tensor in self.written]
        torch.clear_autocast_cache()
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield before
        finally:
            torch.clear_autocast_cache()
            for tensor, value in zip(self.written, before, strict=True):
                tensor.copy_(value)

    def _outcome(self, work: Callable[[], Results]) -> dict[str, list[torch.Tensor]]:
        with self.undone() as before:
            found = {what: list(map(_sample, tensors)) for what, tensors in work().items()}
            changes = zip(self.written, before, strict=True)
            return found | {
                "updates": [_sample(new.double() - old.double()) for new, old in changes]
            }


def _sample(tensor: torch.Tensor | None) -> torch.Tensor:
    if tensor is None:
        return torch.zeros(0)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat = tensor.detach().flatten().float()
    # An odd stride doesn't keep to one column.
    return torch.cat([flat[:: len(flat) // _SAMPLED | 1], flat.norm()[None]]).cpu()
