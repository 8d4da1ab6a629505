"""Variants taking turns.

A *round* is one block of each, in random order. A *replicate* is some rounds among one set of
processes. It gives every variant one pair with the *anchor*: the baseline, or the best so far.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean

from hotlap.errors import HotlapError
from hotlap.runners.stepper import Steps
from hotlap.stats import speedup as stats
from hotlap.trials.entry import Bench, Entry, Isolation, Stopped

# A variant is cut short when after this many rounds its whole interval lies below this speed-up.
_ROUNDS_TO_DROP, _HOPELESS = 3, 0.25
_BLOCKS_APART = 5


@dataclass(frozen=True)
class Rule:
    """When a replicate ends. It looks at precision, since the result would bias it."""

    fewest_rounds: int = 6
    most_rounds: int = 30
    standard_error: float = 0.012
    seconds_per_entry: float = 2.5
    # A search's figures are never the reported ones, so it may stop at a verdict.
    steers: bool = False


@dataclass(eq=False)
class Replicate:
    blocks: dict[Entry, list[Steps]] = field(default_factory=dict)
    in_turns: bool = True

    def per_sample(self, entry: Entry) -> list[float]:
        blocks = self.blocks.get(entry, [])
        if usual := self._usual_size:
            return [block.seconds / block.values * usual for block in blocks]
        return [block.seconds / max(block.samples, 1) for block in blocks]

    @property
    def _usual_size(self) -> float | None:
        """A block of one slow step can't average out inputs of uneven size, so it is scaled.

        This is their mean number of values in a sample, where that is so.
        """
        if not self.blocks or any(entry.other_target for entry in self.blocks):
            return None
        if any(len(block.each) > 1 for block in next(iter(self.blocks.values()))):  # the anchor's
            return None
        blocks = [block for each in self.blocks.values() for block in each]
        if not all(block.values and block.samples for block in blocks):
            return None
        sizes = [block.values / block.samples for block in blocks]
        return fmean(sizes) if len(set(sizes)) > 1 else None

    def log_ratios(self, entry: Entry, over: Entry) -> list[float]:
        return stats.log_ratios(self.per_sample(over), self.per_sample(entry))


class _Crowded(Exception):
    """The anchor ran out of memory beside other workers."""


class Race:
    def __init__(
        self,
        bench: Bench,
        anchor: Entry,
        entries: Sequence[Entry],
        rng: random.Random,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.bench, self.entries, self.replicates = bench, list(entries), list[Replicate]()
        self.anchor, self._rng, self._on_change = anchor, rng, on_change
        # The anchor's speed-up over the baseline, where it is not the baseline.
        self.lead: stats.Speedup | None = None

    def speedup(self, entry: Entry) -> stats.Speedup | None:
        """Over the anchor."""
        found = [each for each in self.replicates if each.blocks.get(entry)]
        in_turns = all(each.in_turns for each in found)
        spread = stats.PROCESS_SPREAD if in_turns else stats.DRIFT_SPREAD
        return stats.estimate([each.log_ratios(entry, self.anchor) for each in found], spread)

    def seconds_per_sample(self, entry: Entry) -> float:
        return geometric_mean(t for each in self.replicates for t in each.per_sample(entry))

    def over_baseline(self, entry: Entry) -> stats.Speedup | None:
        found = self.speedup(entry)
        return found.times(self.lead) if found and self.lead else found

    def replicate(
        self, rule: Rule, entries: Iterable[Entry] | None = None, judge: bool = False
    ) -> None:
        """Give each running entry one more pair, in as many groups as memory requires.

        The last group's workers stay open. Call `close` first for a fresh set of processes.
        """
        waiting = [entry for entry in entries or self.entries if entry.is_running]
        while waiting:
            self.close(self.entries)
            if any(entry.isolation is Isolation.ALONE for entry in (self.anchor, waiting[0])):
                group = [waiting.pop(0)]
                self._run_apart(group[0], judge)
            else:
                group = []
                try:
                    self._admit(waiting, group)
                    self._take_turns(group, rule)
                    for entry in [self.anchor, *group]:
                        self._finish(entry, judge and entry in group)
                except _Crowded:
                    for entry in group:
                        if entry.stopped is None:
                            self._stop(entry, Stopped("failed", "out of memory", True))
            waiting[:0] = [entry for entry in group if self._gets_more_room(entry, len(group))]
            self._on_change()

    def passes(self, entry: Entry) -> bool:
        """Make the checks that have waited until the entry was shown to be worth them."""
        if entry.isolation is Isolation.ALONE:
            self.close()
        self._attempt(entry, self.bench.verify)
        self._on_change()
        return entry.stopped is None

    def close(self, entries: Iterable[Entry] | None = None) -> None:
        for entry in [self.anchor, *self.entries] if entries is None else entries:
            self.bench.close(entry)

    def _admit(self, waiting: list[Entry], group: list[Entry]) -> None:
        """Move entries from `waiting` to `group`, opening each, while there is room."""
        while waiting:
            entry = waiting[0]
            others = [member for member in group if member.stopped is None]
            if others and (entry.isolation or others[0].isolation or not self.bench.has_room()):
                return
            group.append(waiting.pop(0))
            self._attempt(self.anchor, self._ensure_open)
            self._attempt(entry, self._ensure_open)
            if entry.stopped:
                self._on_change()
                if entry.stopped.out_of_memory:
                    return

    def _take_turns(self, group: list[Entry], rule: Rule) -> None:
        running = [entry for entry in group if entry.is_running]
        if not running:
            return
        replicate = Replicate({entry: [] for entry in [self.anchor, *running]})
        self.replicates.append(replicate)
        began, allowance = self.bench.now(), rule.seconds_per_entry * len(replicate.blocks)
        for done in range(1, rule.most_rounds + 1):
            order = [self.anchor, *running]
            self._rng.shuffle(order)
            for entry in order:
                self._add_block(entry, replicate)
            ratios = {entry: replicate.log_ratios(entry, self.anchor) for entry in running}
            is_settled = True
            for entry in running:
                so_far = stats.estimate([ratios[entry]])
                if so_far and done >= _ROUNDS_TO_DROP:
                    entry.cut_short |= so_far.high < _HOPELESS
                is_shown = rule.steers and so_far and so_far.verdict() in ("faster", "slower")
                is_precise = stats.standard_error(ratios[entry]) <= rule.standard_error
                is_settled &= bool(is_shown or is_precise or not entry.is_running)
            running = [entry for entry in running if entry.is_running]
            spent = self.bench.now() - began
            if not running or (done > 1 and self.bench.now() + spent / done > self.bench.deadline):
                return
            if done >= rule.fewest_rounds and (is_settled or spent > allowance):
                return

    def _run_apart(self, entry: Entry, judge: bool) -> None:
        """One process at a time, for a variant that doesn't fit in memory beside the anchor."""
        self.close()
        entry.isolation = Isolation.ALONE
        order = [self.anchor, entry]
        self._rng.shuffle(order)
        replicate = Replicate({member: [] for member in order}, in_turns=False)
        for member in order:
            try:
                self._attempt(member, self._ensure_open)
                for _ in range(_BLOCKS_APART):
                    self._add_block(member, replicate)
                self._finish(member, judge and member is entry)
            except _Crowded:
                raise HotlapError(f"{member.name} ran out of memory, even alone") from None
            self.bench.close(member)
            if entry.stopped:
                return
        self.replicates.append(replicate)

    def _add_block(self, entry: Entry, replicate: Replicate) -> None:
        self._attempt(entry, lambda _: replicate.blocks[entry].append(self.bench.run_block(entry)))

    def _finish(self, entry: Entry, judge: bool) -> None:
        if self.bench.is_open(entry):
            self._attempt(entry, self.bench.inspect)
        if judge:
            self._attempt(entry, self.bench.judge)

    def _ensure_open(self, entry: Entry) -> None:
        smaller = entry.follows.stopped if entry.follows else None
        if smaller and smaller.out_of_memory and entry.follows:
            entry.isolation = Isolation.ALONE  # no amount of room will help
            reason = f"not tried: {entry.follows.name} already ran out of memory"
            if smaller.verdict == "unavailable":
                reason = smaller.reason
            raise Stopped("unavailable", reason, out_of_memory=True)
        if not self.bench.is_open(entry):
            self.bench.open(entry)

    def _attempt(self, entry: Entry, action: Callable[[Entry], None]) -> None:
        if entry.stopped:
            return
        try:
            action(entry)
        except Stopped as stop:
            if entry is not self.anchor:
                self._stop(entry, stop)
            elif stop.out_of_memory:
                raise _Crowded from None
            else:
                entry.stopped = stop
                raise

    def _stop(self, entry: Entry, stop: Stopped) -> None:
        entry.stopped = stop
        self.bench.close(entry)

    def _gets_more_room(self, entry: Entry, group_size: int) -> bool:
        """Idle workers hold memory too, so running out is final only when alone."""
        if (
            not (entry.stopped and entry.stopped.out_of_memory)
            or entry.isolation is Isolation.ALONE
        ):
            return False
        entry.stopped = None
        entry.isolation = Isolation.ALONE if group_size == 1 else Isolation.WITH_ANCHOR
        return True


def run_pairs(
    race: Race,
    pairs: int,
    until: float = math.inf,
    judge: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> None:
    """Measure in fresh processes, `pairs` times, or fewer if the next would end after `until`."""
    bench, last_seconds = race.bench, 0.0
    for number in range(1, pairs + 1):
        began = bench.now()
        if not any(entry.is_running for entry in race.entries):
            return
        if number > 1 and began + last_seconds > until:
            return
        say(f"Timing in turns, with fresh processes: {number} of {pairs}")
        race.replicate(Rule(), judge=judge)
        race.close()
        last_seconds = bench.now() - began
        if number == 1:  # compiling and checking are not repeated
            last_seconds -= sum(e.opening_seconds[0] for e in race.entries if e.opening_seconds) / 2
