"""Leaving each setting out in turn, to learn what it contributes and drop those that don't."""

from contextlib import suppress

from hotlap.basics.defaults import PAIRS
from hotlap.knobs import registry
from hotlap.processes.workers import OutOfTime
from hotlap.results.schema import Contribution, Tuning
from hotlap.search.climb import (
    RULE,
    Champion,
    entry_for,
    is_accurate,
    is_open_question,
    is_promising,
    is_shown,
)
from hotlap.search.costs import Costs
from hotlap.stats.speedup import PAIRS_TO_TRUST, Speedup
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race
from hotlap.trials.session import Session


def as_added(champion: Champion) -> list[Contribution]:
    """Settings that were added in one go have one gain between them."""
    recipe, gains = champion.entry.recipe, list(champion.evidence.values())
    return [
        Contribution(
            knob=name,
            value=recipe[name],
            speedup=gain,
            method="added" if gains.count(gain) == 1 else "together",
        )
        for name, gain in champion.evidence.items()
        if name in recipe
    ]


def prune(
    session: Session[Tuning], costs: Costs, champion: Champion
) -> tuple[Entry, list[Contribution]]:
    """The recipe with only the settings whose gain is shown, and what each gains.

    Where there is no time to leave a setting out, its gain from when it was added stands.
    """
    winner, base = champion.entry, session.bench.baseline.recipe
    while True:
        names = [name for name in winner.recipe if name not in base]
        without = _affordable_omissions(session, costs, winner, names) if len(names) > 1 else {}
        race = session.new_race([winner], list(without.values()), listed=False)
        gains: dict[str, Speedup] = {}
        simpler = None
        with suppress(OutOfTime, Stopped):
            if without:
                session.say("Measuring what each setting contributes")
                _measure(session, costs, race, without, gains)
            # Only one goes at a time: two settings may each be able to stand in for the other.
            for name in sorted(gains, key=lambda name: gains[name].value):
                pairs = sum(without[name] in replicate.blocks for replicate in race.replicates)
                # Its gain was shown when it was added, so one noisy pair can't undo that.
                enough = pairs >= PAIRS_TO_TRUST and not is_promising(gains[name])
                settled = enough or not is_open_question(gains[name])
                if (
                    not is_shown(gains[name])
                    and settled
                    and is_accurate(session, race, without[name])
                ):
                    simpler = without[name]
                    break
        race.close()
        if simpler is None:
            contributions = as_added(Champion(winner, champion.evidence))
            for each in contributions:
                if is_shown(gains.get(each.knob)):
                    each.speedup, each.method = gains[each.knob], "left out"
            return winner, contributions
        winner, simpler.cut_short = simpler, False


def _affordable_omissions(
    session: Session[Tuning], costs: Costs, winner: Entry, names: list[str]
) -> dict[str, Entry]:
    base, left = session.bench.baseline.recipe, session.bench.deadline - session.bench.now()
    left -= costs.replicate([winner])
    checked = [e for race in session.races for e in race.entries if e.check and not e.stopped]
    options = {}
    for name in names:
        # What a setting carries out goes with it.
        gone = [name, *(k.name for k in registry.switched_on(winner.recipe) if name in k.needs)]
        entry = entry_for({k: v for k, v in winner.recipe.items() if k not in gone}, base)
        if not registry.why_unavailable(entry.recipe, costs.situation):
            options[name] = next((e for e in checked if e.recipe == entry.recipe), entry)
    chosen = {}
    for name in sorted(options, key=lambda name: costs.reopening(options[name])):
        left -= costs.replicate([options[name]])
        if left >= 0:
            chosen[name] = options[name]
    return chosen


def _measure(
    session: Session[Tuning],
    costs: Costs,
    race: Race,
    without: dict[str, Entry],
    gains: dict[str, Speedup],
) -> None:
    """Fill `gains`, with more pairs for those that are neither shown nor ruled out."""
    (winner,), unsure = race.anchors, list(without.values())
    for _ in range(PAIRS):
        race.close()
        for entry in unsure:
            entry.cut_short = False  # a few unlucky rounds don't settle it
        race.replicate(RULE, unsure)
        for name, entry in without.items():
            if not entry.stopped and (loss := race.speedup(entry, winner)):
                gains[name] = loss.inverse()
        unsure = [without[name] for name, gain in gains.items() if is_open_question(gain)]
        if (
            not unsure
            or session.bench.now() + costs.replicate([winner, *unsure]) > session.bench.deadline
        ):
            return
