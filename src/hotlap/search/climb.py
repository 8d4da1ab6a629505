"""The search itself: take up whatever is faster than the best recipe, or as fast and simpler."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from hotlap.basics.defaults import PAIRS
from hotlap.processes.workers import OutOfTime
from hotlap.recipe import label
from hotlap.report import text
from hotlap.results.schema import Contribution, Tuning
from hotlap.search.candidates import Recipe
from hotlap.search.costs import Costs
from hotlap.search.planner import Planner
from hotlap.stats.speedup import BAND, PAIRS_TO_TRUST, Speedup
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race
from hotlap.trials.rows import has_no_effect, is_idle
from hotlap.trials.session import Session

_NO_CHANGE = Speedup(1.0, 1.0, 1.0)
# More pairs stand a chance of showing a gain of this size, and it is worth having.
PROMISING = 1 + 2 * BAND
# A first gain of this size is settled before anything bolder is tried.
_WORTH_SECURING = 1.25


@dataclass
class Incumbent:
    entry: Entry
    over_baseline: Speedup | None = None
    # What each setting gained: when it was added, and against this recipe without it.
    added: dict[str, Speedup] = field(default_factory=dict)
    left_out: dict[str, Speedup] = field(default_factory=dict)

    def contributions(self) -> list[Contribution]:
        found, gains = [], list(self.added.values())
        for name in filter(self.entry.recipe.__contains__, self.added):
            each = Contribution(
                knob=name, value=self.entry.recipe[name], speedup=self.added[name], method="added"
            )
            if name in self.left_out:
                each.speedup, each.method = self.left_out[name], "left out"
            elif gains.count(each.speedup) > 1:
                each.method = "together"
            found.append(each)
        return found


def saved_seconds(record: Tuning, race: Race, entry: Entry) -> float | None:
    """Over the whole job, against the race's anchor, once the caches are filled."""
    if not (record.job_steps and (gain := race.speedup(entry))):
        return None
    before = race.seconds_per_sample(race.anchor)
    after = before / gain.value
    extra = entry.startup_seconds(after, -1) - race.anchor.startup_seconds(before, -1)
    return record.job_steps * record.job.batch_size * (before - after) - extra


class Climb:
    def __init__(self, session: Session[Tuning], costs: Costs, planner: Planner) -> None:
        self._session, self._bench = session, session.bench
        self._costs, self._planner = costs, planner
        # Each recipe that was the best for a while, from the baseline on.
        self.incumbents = [Incumbent(session.bench.baseline)]
        # One that was shown to be faster, and that there was no time to check.
        self.unchecked: Entry | None = None

    @property
    def best(self) -> Incumbent:
        return self.incumbents[-1]

    def run(self, deadlines: Callable[[Entry], tuple[float, float]]) -> None:
        """`deadlines(best)` says when trials must end, and when checking a new winner must."""
        while True:
            lead = self.best.over_baseline
            self._costs.lead = lead.value if lead else 1.0
            (deadline, last_moment), best = deadlines(self.best.entry), self.best.entry.recipe
            left = deadline - self._bench.now()
            if not (recipes := self._planner.next_race(best, left)):
                return
            self._bench.deadline = self._bench.now() + self._planner.patience(recipes, best, left)
            self._race(recipes, last_moment)

    def _race(self, recipes: list[Recipe], last_moment: float) -> None:
        holder, entries = self.best, list(map(self._entry_for, recipes))
        race = self._session.new_race(holder.entry, entries, listed=True)
        race.lead = holder.over_baseline
        try:
            with suppress(OutOfTime):
                race.replicate(self._costs.rule)
                self._settle_close_calls(race)
            self._bench.deadline, gains = last_moment, _gains(race)
            for entry, gain in gains.items():
                if len(gone := _left_out(race, entry)) == 1 and gain.verdict() == "slower":
                    holder.left_out[gone[0]] = gain.inverse()
            winners = [entry for entry in gains if _outcome(race, entry) == "won"]
            winners.sort(key=lambda e: -gains[e].value * PROMISING ** len(_left_out(race, e)))
            with suppress(OutOfTime):
                any(self._take_up(entry, race) for entry in winners)
        except Stopped:  # the best so far failed in a later process: fall back to the one before
            self.incumbents.remove(holder)
            self._planner.learn(holder.entry.recipe, self.best.entry.recipe, None, stopped=True)
        for entry, recipe in zip(entries, recipes, strict=True):
            if (found := race.speedup(entry)) or entry.stopped:
                found = _NO_CHANGE if is_idle(entry, holder.entry) else found
                self._planner.learn(recipe, holder.entry.recipe, found, bool(entry.stopped))
            else:
                self._costs.note_overrun(recipe)
        kept = (self.best.entry, self._bench.baseline if self._bench.has_room() else None)
        race.close(entry for entry in [holder.entry, *entries] if entry not in kept)
        self._session.update()

    def _entry_for(self, recipe: Recipe) -> Entry:
        """One that has run before keeps its check, and its row moves to the new race."""
        for race in self._session.races:
            for entry in (each for each in race.entries if each.recipe == recipe):
                race.entries.remove(entry)
                entry.cut_short = False
                return entry
        return Entry(self._name(recipe), dict(recipe))

    def _name(self, recipe: Recipe) -> str:
        return label({k: v for k, v in recipe.items() if self._bench.baseline.recipe.get(k) != v})

    def _settle_close_calls(self, race: Race) -> None:
        """A small difference needs more pairs. With a clear winner it waits its turn."""
        for _ in range(PAIRS - 1):
            outcomes = {entry: _outcome(race, entry) for entry in _gains(race)}
            close = [entry for entry, outcome in outcomes.items() if outcome == "open"]
            ends = self._bench.now() + self._costs.replicate([race.anchor, *close])
            if not close or "won" in outcomes.values():
                return
            spare = self._bench.deadline - ends
            is_first = (
                race.anchor is self._bench.baseline
                and max(gain.value for gain in _gains(race).values()) > _WORTH_SECURING
            )
            if not (spare > 0 if is_first else self._planner.can_spare(race.anchor.recipe, spare)):
                return
            race.close()
            race.replicate(self._costs.rule, close)

    def _take_up(self, entry: Entry, race: Race) -> bool:
        before, gain, lead = self.best, race.speedup(entry), race.over_baseline(entry)
        assert gain and lead
        is_simpler = bool(_left_out(race, entry))
        if not (is_simpler or self._pays_back(entry, race)):
            return False
        if gain.verdict() == "faster":
            waiting = "" if entry.check else ", still to be checked"
            self._session.announce(f"Provisional: {text.ratio(lead)} with {entry.name}{waiting}")
        self.unchecked = entry
        passes, self.unchecked = race.passes(entry), None
        if not passes:
            self._session.announce(f"{entry.name} is out: {entry.stopped}")
            return False
        for name in entry.recipe.keys() - self._bench.baseline.recipe.keys():
            if has_no_effect(entry.effects.get(name, "")):
                del entry.recipe[name], entry.effects[name]
        entry.name = self._name(entry.recipe)
        changed = (k for k, value in entry.recipe.items() if before.entry.recipe.get(k) != value)
        added = before.added | dict.fromkeys(changed, gain)
        self.incumbents.append(Incumbent(entry, lead, added, before.left_out if is_simpler else {}))
        return True

    def _pays_back(self, entry: Entry, race: Race) -> bool:
        record = self._session.record

        def loses() -> bool:
            return (saved_seconds(record, race, entry) or 0.0) < 0

        if loses() and len(entry.first_steps) == 1:  # a second start finds the caches filled
            race.close()
            race.replicate(self._costs.rule, [entry])
        if loses():
            reason = f"faster, but its start-up would not pay back in {record.job_steps:,} steps"
            record.untried[entry.name] = reason
        return not loses()


def _gains(race: Race) -> dict[Entry, Speedup]:
    """For the entries that ran, and whose new settings did something."""
    running = (e for e in race.entries if not (e.stopped or is_idle(e, race.anchor)))
    return {entry: gain for entry in running if (gain := race.speedup(entry))}


def _left_out(race: Race, entry: Entry) -> list[str]:
    """The anchor's settings that it lacks, if that is the only difference."""
    ours, theirs = entry.recipe, race.anchor.recipe
    return [name for name in theirs if name not in ours] if ours.items() <= theirs.items() else []


def _outcome(race: Race, entry: Entry) -> str:
    gain = race.speedup(entry)
    assert gain
    if gain.verdict() == "faster":
        return "won"
    if not _left_out(race, entry):
        return "open" if gain.value > PROMISING else "lost"
    # A simpler recipe wins where what it lacks adds little. One noisy pair decides neither way.
    loss, pairs = gain.inverse(), sum(entry in each.blocks for each in race.replicates)
    if gain.verdict() == "slower" and (pairs > 1 or loss.low > PROMISING**2):
        return "lost"
    is_small = loss.high < PROMISING + BAND or (pairs >= PAIRS_TO_TRUST and loss.value < PROMISING)
    return "won" if is_small else "open"
