"""Moving a loader's work into workers, out of them, or to another number of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hotlap.data.loaders.apart import apart
from hotlap.data.loaders.guarded import Care, guarded, is_watched
from hotlap.data.loaders.probing import examine
from hotlap.data.loaders.reach import Reach
from hotlap.data.loaders.same_stream import check_stream
from hotlap.data.loaders.sharding import duplicates_samples
from hotlap.data.sources import reconfigured
from hotlap.errors import HotlapError, Rejected, first_few


class Moves:
    """Each data set is examined once, and again if it comes to run other code."""

    def __init__(self, workers: int, say: Callable[[str], None]) -> None:
        self._workers, self._say = workers, say
        self._changes: dict[object, Callable[[DataLoader[Any]], DataLoader[Any]] | None] = {}
        # Why loaders were left alone, or went back to the main process.
        self.problems: list[HotlapError] = []
        self.gave_way = self.missed_a_change = False

    def moved(self, loader: DataLoader[Any], may_persist: bool) -> DataLoader[Any]:
        """A changed copy; or the loader itself, where nothing can or need change."""
        adds_persistence = may_persist and self._workers and not loader.persistent_workers
        if loader.num_workers == self._workers and not adds_persistence:
            return loader
        reach = Reach.of(loader)
        parts = (*reach.generators, *reach.files, *reach.lines, *reach.code)
        key = (id(loader.dataset), type(loader.dataset), loader.num_workers, frozenset(parts))
        if key not in self._changes:
            try:
                self._changes[key] = self._plan(loader, reach, may_persist)
            except HotlapError as problem:
                self._changes[key] = None
                self.problems.append(problem)
                self._say(f"leaves a loader alone: {problem}")
        change = self._changes[key]
        return change(loader) if change else loader

    def _plan(
        self, loader: DataLoader[Any], reach: Reach, may_persist: bool
    ) -> Callable[[DataLoader[Any]], DataLoader[Any]] | None:
        owner = next(kind for kind in type(loader).__mro__ if "_get_iterator" in vars(kind))
        if owner is not DataLoader and owner.__module__ != guarded.__module__:
            raise Rejected(f"{owner.__name__} starts its workers in a way of its own")
        habits = examine(loader, reach, self._workers)
        is_stream = isinstance(loader.dataset, IterableDataset)
        persists = loader.persistent_workers or (may_persist and not habits.needs_fresh_workers)
        if loader.num_workers == self._workers and not persists:
            return None
        change: Callable[[DataLoader[Any]], DataLoader[Any]] = partial(reconfigured, num_workers=0)
        if self._workers:
            care = Care(
                replaces_main=not loader.num_workers,
                were_persistent=loader.persistent_workers,
                drawn=frozenset() if loader.num_workers else habits.drawn,
                on_giving_way=partial(self._give_way, is_stream),
            )
            change = partial(
                guarded, care=care, num_workers=self._workers, persistent_workers=persists
            )
        if is_stream and loader.num_workers != self._workers:
            # How a stream is shared out is up to its own code, so only reading it can tell.
            if self._workers > loader.num_workers and apart(duplicates_samples, change(loader)):
                raise Rejected(
                    "the IterableDataset isn't sharded, so each worker would duplicate its "
                    "samples. Split it with torch.utils.data.get_worker_info()"
                )
            check_stream(*(reconfigured(x, pin_memory=False) for x in (loader, change(loader))))
        return change

    def _give_way(self, is_stream: bool, reason: str) -> None:
        self.gave_way = True
        self.missed_a_change |= is_stream
        self.problems.insert(0, Rejected(reason))
        self._say(f"gives way to loading in the main process: {reason}")


def why_timing_matters(loader: DataLoader[Any]) -> str | None:
    """Why loading further ahead, or less far, could give other samples."""
    if is_watched(loader):
        return None
    reach = Reach.of(loader)
    for name in (*reach.shared_values, *reach.lines):
        return f"`{name}` is shared with the workers, which would read it at other moments"
    return None


def advice_for(loader: object) -> tuple[str, ...]:
    """Comments on what hotlap does for the loader's workers, and plain PyTorch doesn't."""
    if not isinstance(loader, DataLoader) or loader.num_workers:
        return ()
    reach = Reach.of(loader)
    deeds = {"seed anew from torch.initial_seed()": reach.generators, "open again": reach.files}
    return tuple(
        f"# Workers need a worker_init_fn, to {deed}: {first_few(list(names))}"
        for deed, names in deeds.items()
        if names
    )
