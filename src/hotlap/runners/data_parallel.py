"""Steps whose gradients are averaged over the ranks, and the time that they wait for that."""

import warnings
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from hotlap.pytorch.calls import rehearsing
from hotlap.runners.ranks import Team
from hotlap.runners.runner import Runner
from hotlap.runners.stepper import WAITING, Stepper


def average_gradients(team: Team, runner: Runner) -> None:
    """From now on the runner's steps are data-parallel."""
    if team.size == 1:
        return
    with rehearsing(runner.model):
        runner.loss(runner.transfer(runner.next_batch())).backward()
    unused = any(p.requires_grad and p.grad is None for p in runner.model.parameters())
    runner.model.zero_grad()
    # Buffers are shared once an epoch: doing it at each step would make the forward pass wait.
    with warnings.catch_warnings(action="ignore"):  # the newer spelling needs torch 2.14
        parallel = DistributedDataParallel(
            _Loss(runner),
            broadcast_buffers=False,
            find_unused_parameters=any(team.gather(unused)),
        )
    team.share_buffers(runner.model)

    _note_waiting(parallel, runner, None)
    runner.train_through(parallel)


def note_waiting(runner: Stepper) -> None:
    """For a script that has its own DDP."""
    for module in runner.model.modules():
        if isinstance(module, DistributedDataParallel):
            with suppress(RuntimeError):  # the script has a hook of its own
                _note_waiting(module, runner, module.process_group)


def _note_waiting(parallel: DistributedDataParallel, runner: Stepper, group: Any) -> None:
    def exchange(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if bucket.is_last():
            runner.begin_phase(WAITING)
        return allreduce_hook(group, bucket)

    parallel.register_comm_hook(group, exchange)


class _Loss(nn.Module):
    """DDP must see the whole forward pass as one call, however the workload makes it."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.model, self._runner = runner.model, runner

    def forward(self, batch: Any) -> torch.Tensor:
        return self._runner.loss(batch)
