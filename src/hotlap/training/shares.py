"""Each rank's share of an epoch. Together, N ranks take the steps of one with N times the batch."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from hotlap.data.batches import count_samples
from hotlap.data.sources import epoch_length, reconfigured
from hotlap.machine.flags import seed_everything
from hotlap.runners.ranks import Team

T = TypeVar("T")


def training_share(
    data: Iterable[Any], team: Team, seed: int, epoch: int
) -> tuple[Iterator[tuple[Any, float]], int | None]:
    """This rank's batches, each with the weight of its loss; and how many there are, if known.

    Every random draw of the epoch follows from the seed, the epoch and the rank, so a resumed run
    repeats them. That is also why loader workers start afresh in each epoch.
    """
    common = hash((seed, epoch)) % 2**32
    seed_everything(common)
    if isinstance(data, DataLoader):
        data = reconfigured(data, persistent_workers=False)
        for owner in (data, data.sampler):
            if generator := getattr(owner, "generator", None):
                generator.manual_seed(common)
    if isinstance(data, DataLoader) and isinstance(data.sampler, DistributedSampler):
        data.sampler.set_epoch(epoch)  # the user has shared it out already
        seed_everything(common + team.rank)
        return ((batch, 1.0) for batch in data), len(data)
    if not (isinstance(data, DataLoader) and _has_indices(data)):
        length = epoch_length(data)
        return _dealt(data, team, count_samples), length and -(-length // team.size)
    indices = list(data.batch_sampler or ())
    if data.drop_last and len(indices) > team.size:
        indices = indices[: len(indices) - len(indices) % team.size]
    dealt = list(_dealt(indices, team, len))
    seed_everything(common + team.rank)
    loader = reconfigured(data, batch_sampler=[batch for batch, _ in dealt])
    return zip(loader, (weight for _, weight in dealt), strict=True), len(dealt)


def held_out_share(data: Iterable[Any], team: Team) -> Iterable[Any]:
    """Every sample goes to exactly one rank. Each rank must have the same seed."""
    if not (isinstance(data, DataLoader) and _has_indices(data)):
        return itertools.islice(data, team.rank, None, team.size)
    batches: Iterable[Any] = data.batch_sampler or ()
    if isinstance(data.sampler, DistributedSampler):  # which would repeat samples to even out
        batches = BatchSampler(range(len(data.dataset)), data.batch_size or 1, False)  # type: ignore[arg-type]
    return reconfigured(data, batch_sampler=list(batches)[team.rank :: team.size])


def _has_indices(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _dealt(batches: Iterable[T], team: Team, size_of: Any) -> Iterator[tuple[T, float]]:
    remaining = iter(batches)
    while hand := list(itertools.islice(remaining, team.size)):
        if team.rank < len(hand):
            ours = hand[team.rank]
            yield ours, size_of(ours) * team.size / sum(map(size_of, hand))
        else:  # none is left for this rank, but it must still take part in the step
            yield hand[0], 0.0
