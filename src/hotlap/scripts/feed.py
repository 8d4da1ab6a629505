"""The batches that a script fetches: which of them train, and how many samples a step had."""

from collections import deque
from collections.abc import Callable
from typing import Any

from hotlap.data.batches import count_samples, sample_counter
from hotlap.data.fetching.dataset import own_dataset
from hotlap.runners.confinement import Confinement

# A framework may fetch this many batches before it uses them.
_LOOK_AHEAD = 2


class Source:
    """One data set, however many loaders and epochs read it."""

    def __init__(self, dataset: object) -> None:
        self.dataset = dataset  # so that its id stays its own
        self.loader: Any = None
        # The script's own loader, before any knob, and how often one was started.
        self.given: Any = None
        self.starts = 0
        self.trains = False
        self.confinement = Confinement()
        self.sizes: deque[int] = deque(maxlen=4096)
        self._count: Callable[[Any], int] | None = None

    def add(self, batch: Any) -> None:
        if self._count is None:
            size = getattr(self.loader, "batch_size", None)
            self._count = sample_counter(batch, size) if size else count_samples
        self.sizes.append(self._count(batch))

    def take(self, passes: int) -> tuple[int, int]:
        """The samples and the batches of a step that made this many passes."""
        count = min(len(self.sizes), max(passes, 1, len(self.sizes) - _LOOK_AHEAD))
        return sum(self.sizes.popleft() for _ in range(count)), count


class Feed:
    """Whether a batch was for training shows only in what is done with it afterwards."""

    def __init__(self) -> None:
        self.training: Source | None = None
        self.batches_in_a_step = 1
        self._sources: dict[int, Source] = {}
        # The sources of the batches in hand, and whether a model has had those.
        self._in_hand: list[Source] = []
        self._is_used = self._was_validation = False
        # By id, since a training set may be read by another iterator to be scored.
        self._last_iterator = self._validating_iterator = 0

    @property
    def may_be_validating(self) -> bool:
        return bool(self._validating_iterator or self._in_hand)

    @property
    def training_starts(self) -> int:
        return sum(source.starts for source in self._sources.values() if source.trains)

    @property
    def training_confinement(self) -> Confinement | None:
        source = self.training
        return source.confinement if source and source.confinement.is_in_place else None

    def source_of(self, dataset: object) -> Source:
        dataset = own_dataset(dataset)  # an iterator has it as the knobs wrapped it
        if id(dataset) not in self._sources:
            self._sources[id(dataset)] = Source(dataset)
        return self._sources[id(dataset)]

    def asked(self, source: Source, iterator: object | None) -> bool:
        """Before a fetch, or with None a new iterator. Returns whether it is known to train."""
        if self._is_used:
            for each in self._in_hand if self._was_validation else ():
                each.sizes.clear()
            self._in_hand, self._is_used, self._was_validation = [], False, False
        if iterator is None:  # persistent workers reuse theirs
            self._validating_iterator = 0
        return source.trains and id(iterator) != self._validating_iterator

    def fetched(self, source: Source, iterator: object, batch: Any) -> None:
        source.add(batch)
        self._in_hand = [*(each for each in self._in_hand if each is not source), source]
        self._last_iterator = id(iterator)

    def used(self, for_validation: bool) -> None:
        self._is_used = True
        if for_validation and self._in_hand:
            self._validating_iterator, self._was_validation = self._last_iterator, True

    def trained(self) -> None:
        """This overrules what looked like validation, such as a frozen backbone's call."""
        for source in self._in_hand:
            source.trains = True
            self.training = self.training or source
            self._validating_iterator, self._was_validation = 0, False

    def take_samples(self, passes: int) -> int:
        """At the end of a step with this many backward passes."""
        taken = [source.take(passes) for source in self._sources.values() if source.trains]
        self.batches_in_a_step = max([self.batches_in_a_step, *(count for _, count in taken)])
        self._in_hand = []
        return sum(samples for samples, _ in taken)
