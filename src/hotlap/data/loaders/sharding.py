"""Whether several loader workers share out an IterableDataset, or each repeat all of it."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from hotlap.data.batches import count_samples
from hotlap.data.sources import reconfigured
from hotlap.machine.flags import seed_everything, seeded
from hotlap.pytorch.tensors import tensors_in

_COUNTING_SECONDS = 1.0


def duplicates_samples(loader: DataLoader[Any]) -> bool:
    if loader.num_workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return False
    probe = reconfigured(
        loader,
        num_workers=2,
        pin_memory=False,
        persistent_workers=False,
        worker_init_fn=_SameSeed(loader.worker_init_fn),
    )
    with seeded(0):
        first_two = [list(tensors_in(batch)) for batch in itertools.islice(probe, 2)]
        if len(first_two) == 2 and first_two[0] and all(map(torch.equal, *first_two)):
            return True
        # A data set that shuffles with a generator of its own only shows in the total.
        alone = _count(reconfigured(probe, num_workers=1), _COUNTING_SECONDS)
        return alone is not None and (_count(probe, 4 * _COUNTING_SECONDS) or 0) > 1.5 * alone


@dataclass
class _SameSeed:
    """Takes chance away, so that only sharding can make two workers differ."""

    users_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        if self.users_init:
            self.users_init(worker_id)
        seed_everything(0)


def _count(loader: DataLoader[Any], seconds: float) -> int | None:
    """The samples in one epoch, or None if it lasts longer than `seconds`."""
    deadline, total = time.monotonic() + seconds, 0
    for batch in loader:
        total += count_samples(batch)
        if time.monotonic() > deadline:
            return None
    return total
