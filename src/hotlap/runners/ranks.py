"""This process's place among those that torchrun started, and what they tell each other."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from statistics import median
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from hotlap.errors import HotlapError, one_line
from hotlap.processes.torchrun import rank_and_size
from hotlap.results.profile import Phases
from hotlap.results.training import Rank, Ranks

T = TypeVar("T")

_PATIENCE_SECONDS = 1800.0
_LOST = re.compile(
    r"by peer|connection (reset|closed)|timed out|broken pipe|remote process exited", re.IGNORECASE
)
# A rank is the straggler when it computes for this much longer than the others do.
_STRAGGLING = 1.3


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def of_this_process(cls) -> "Team":
        return cls(*rank_and_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def share_buffers(self, model: nn.Module) -> None:
        """So that every rank scores the model that the leader saves."""
        if self.size > 1:
            for buffer in model.buffers():
                shared = buffer.detach().contiguous()
                dist.broadcast(shared, 0)
                buffer.detach().copy_(shared)

    @contextmanager
    def joined(self, timeout: float | None) -> Iterator[None]:
        """Connect to the other ranks. Losing one ends the block with an error that says so."""
        ours = self.size > 1 and not dist.is_initialized()
        try:
            if ours:
                dist.init_process_group(
                    _backend(), timeout=timedelta(seconds=timeout or _PATIENCE_SECONDS)
                )
            yield
            self.gather(None)  # nobody leaves while another still needs it
        except RuntimeError as error:
            if self.size > 1 and _LOST.search(str(error)):
                raise HotlapError(
                    f"rank {self.rank} lost another rank, which died or hung ({one_line(error)})"
                ) from None
            raise
        if ours:
            dist.destroy_process_group()

    def choose_gpu(self) -> None:
        """Make "cuda" mean this rank's own GPU."""
        if self.size > 1 and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())

    def summarize(
        self, phases: Phases, waiting: float, samples: float, alone: float | None
    ) -> Ranks:
        """From this rank's figures per step, and the samples a second of one process alone."""
        everyone = self.gather(
            (Rank(rank=self.rank, phases=phases, waiting_seconds=waiting), samples)
        )
        ranks = [rank for rank, _ in everyone]
        busy = [rank.phases.total - rank.waiting_seconds for rank in ranks]
        slowest = busy.index(max(busy))
        others = median(busy[:slowest] + busy[slowest + 1 :])
        speed = sum(count for _, count in everyone) / max(rank.phases.total for rank in ranks)
        alone = self.from_leader(alone)
        # A model on the CPU goes through gloo, even where CUDA has been started.
        on_nccl = "nccl" in dist.get_backend() and torch.cuda.memory_allocated()
        return Ranks(
            backend="nccl" if on_nccl else "gloo",
            ranks=ranks,
            communication_seconds=min(rank.waiting_seconds for rank in ranks),
            straggler=slowest if busy[slowest] > _STRAGGLING * others else None,
            samples_per_second=speed,
            alone_samples_per_second=alone,
            scaling_efficiency=speed / (self.size * alone) if alone else None,
        )


def _backend() -> str:
    """NCCL refuses ranks that share a GPU, and Windows lacks it. gloo takes CUDA tensors too."""
    enough = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if has_nccl and enough else "gloo"
