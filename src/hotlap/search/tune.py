"""`tune`: search, measure the winner again, and hand it back."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from hotlap.basics.defaults import PAIRS
from hotlap.errors import HotlapError
from hotlap.knobs.plain_code import plain_code
from hotlap.processes.workers import OutOfTime
from hotlap.results.schema import Best, Contribution, Tuning, Variant, Verdict
from hotlap.scripts.edits import script_edits
from hotlap.scripts.patch_file import script_patch
from hotlap.search import winners
from hotlap.search.candidates import Candidates, Limits
from hotlap.search.climb import PROMISING, Climb, saved_seconds
from hotlap.search.costs import Costs
from hotlap.search.planner import Planner
from hotlap.trials import rows
from hotlap.trials.entry import Entry, Stopped
from hotlap.trials.race import Race, run_pairs
from hotlap.trials.session import Session

# The most that confirming in more pairs than one gets of the time left when the search begins.
_MOST_FOR_PAIRS = 0.2
# The share of the budget that is kept for timing a script's validation, at most.
_MOST_FOR_VALIDATION = 0.08
# For the reports, and for ending the processes.
_ENDING_SECONDS = 2.0
# The share of the budget by which saving may overrun it.
_OVERRUN = 0.05
_OLD_BASELINE = "Time was short, so the winner was confirmed against the search's baseline process."
# On top of the guesses at how long the rest would take.
_MARGIN = 1.3


def tune(session: Session[Tuning], limits: Limits, models: Path) -> None:
    """Fill in the session's record. An inference model is saved in `models`."""
    bench, record = session.bench, session.record
    situation, baseline, budget = bench.description.situation, bench.baseline, record.budget_seconds
    costs = Costs(baseline, situation, bench.step_seconds)
    if baseline.length:
        baseline.length = replace(baseline.length, steps=record.job_steps)
        limits = replace(limits, one_epoch=baseline.length.is_one_epoch)
    validating = min(2 * bench.validation_timing_seconds(), _MOST_FOR_VALIDATION * budget)
    end = session.began + budget - min(costs.saving() + _ENDING_SECONDS, budget / 4) - validating
    available = max(0.0, end - bench.now())

    def pair_seconds(winner: Entry) -> float:
        return costs.replicate([baseline, winner])

    def leaving_time_to_confirm(best: Entry) -> tuple[float, float]:
        if best is baseline:
            needed = min(pair_seconds(best) + bench.first_check_seconds(), available / 2)
            return end - needed, end - costs.timing(best)
        last_moment = end - pair_seconds(best) - bench.judging_seconds(best)
        more_pairs = min((PAIRS - 1) * pair_seconds(best), _MOST_FOR_PAIRS * available)
        return last_moment - more_pairs, last_moment

    candidates = Candidates(baseline.recipe, situation, limits)
    record.untried = dict(candidates.untried)
    winner_file = winners.winner_file(record, situation.architecture)
    planner = Planner(candidates, costs, record.job_steps, winners.recall(winner_file))
    climb = Climb(session, costs, planner)
    climb.run(leaving_time_to_confirm)
    if climb.best.entry is baseline and not climb.unchecked:  # which needs no confirming
        climb.run(lambda best: (end if best is baseline else 0.0, end))
    record.untried = planner.untried(climb.best.entry.recipe) | record.untried
    missing = planner.seconds_to_finish(climb.best.entry.recipe)
    bench.deadline, best, row, race = end, climb.best, None, None
    # The winner meets all the data only now. If that breaks it, the one before stands.
    for best in climb.incumbents[:0:-1]:
        if row:
            record.notes.append(f"{row.name} won the search, but then {row.verdict}: {row.reason}")
        race, row = _confirm(session, best.entry, pair_seconds(best.entry))
        if row is None or row.speedup:
            break
    winner = best.entry
    bench.close(baseline)
    bench.deadline = end
    if not situation.is_script:
        with suppress(OutOfTime):
            bench.score_baseline()
    session.update()

    saved = saved_seconds(record, race, race.entries[0]) if race else None
    if row and race and row.verdict == "faster" and (saved is None or saved > 0):
        bench.deadline = end + validating + _ENDING_SECONDS / 2
        with suppress(OutOfTime):
            bench.time_validation(race.entries)
        row = session.row(race.entries[0], race) or row
        record.baseline = rows.baseline_row(baseline, race.replicates, session.mode)
        record.best = _best(session, row, best.contributions())
        record.best.saved_seconds = saved
        winners.remember(winner_file, candidates.added(winner.recipe), session.mode)
    else:
        hopeful = climb.unchecked if winner is baseline else winner
        if hopeful and _lacked_time(row):
            checking = bench.first_check_seconds() + bench.judging_seconds(hopeful)
            missing = costs.trial(hopeful.recipe) + checking + 2 * pair_seconds(hopeful)
            winners.remember(winner_file, candidates.added(hopeful.recipe), session.mode)
        record.best, winner = _nothing_gained(record, hopeful, row, bool(missing)), baseline
    if missing:
        record.budget_needed = 10 * math.ceil((budget + _MARGIN * missing) / 10)
    if bench.landmarks:
        record.best.code = script_edits(record.best.recipe, situation, bench.landmarks)
        record.best.patch = script_patch(record.best.recipe, situation, bench.landmarks)
    else:
        record.best.code = plain_code(record.best.recipe, situation)
    session.save()
    if session.mode == "infer" and not situation.is_script:
        bench.deadline = session.began + (1 + _OVERRUN) * budget
        _save_model(session, winner, models)


def _confirm(
    session: Session[Tuning], winner: Entry, pair_seconds: float
) -> tuple[Race, Variant | None]:
    """The search favours lucky measurements, so none of them goes into the reported figure."""
    bench, fresh = session.bench, replace(winner, cut_short=False, peak_bytes=None)
    race = session.new_race(bench.baseline, [fresh], listed=False)
    with suppress(OutOfTime):
        try:  # first, so that running out of time costs pairs and never a check
            bench.judge(winner)
        except Stopped as stop:
            fresh.stopped = stop
        fresh.check, fresh.metric = winner.check, winner.metric
        fresh.changed_texts = winner.changed_texts
        bench.close(winner)
        if bench.now() + pair_seconds < bench.deadline or not bench.is_open(bench.baseline):
            race.close()
        else:
            session.record.notes.append(_OLD_BASELINE)
        session.say(f"Measuring the winner again: {winner.name}")
        run_pairs(race, PAIRS, bench.deadline, say=session.say)
    race.close([winner, fresh, bench.baseline])
    return race, session.row(fresh, race)


def _best(session: Session[Tuning], row: Variant, contributions: list[Contribution]) -> Best:
    best = Best(**msgspec.structs.asdict(row), contributions=contributions)
    if len(contributions) == 1 and row.speedup:
        contributions[0].speedup, contributions[0].method = row.speedup, "left out"
    # Whichever part of the recipe ran first paid for compiling or exporting; the rest reused it.
    parts = [v for v in session.record.variants if v.recipe.items() <= row.recipe.items()]
    best.startup_seconds = max(each.startup_seconds or 0.0 for each in (row, *parts))
    best.payback_steps = rows.payback_steps(best, session.record.baseline)
    return best


def _lacked_time(row: Variant | None) -> bool:
    """Whether measuring the winner again was cut short while it still looked good."""
    if row is None or row.speedup is None:
        return row is None
    return (
        row.verdict == "unresolved" and row.speedup.value > PROMISING and len(row.timings) < PAIRS
    )


def _nothing_gained(
    record: Tuning, hopeful: Entry | None, row: Variant | None, is_unfinished: bool
) -> Best:
    if hopeful is None and record.variants:
        reason = "nothing that was tried is shown to be faster than the baseline"
        reason += ", and the budget ran out before the rest" if is_unfinished else ""
    elif hopeful is None:
        reason = "the budget left no time to try anything" if is_unfinished else "nothing to try"
    elif row is None or _lacked_time(row):
        reason = f"{hopeful.name} looked faster, but the budget left no time to confirm it"
    elif row.verdict == "faster":
        reason = f"{hopeful.name} is faster, but would not pay back in {record.job_steps:,} steps"
    else:
        reason = f"{hopeful.name} looked faster, but not when measured again: {row.reason}"
    fields = msgspec.structs.asdict(msgspec.structs.replace(record.baseline, timings=[]))
    verdict: Verdict = "inconclusive" if is_unfinished else "same"
    return Best(**fields, name="baseline", verdict=verdict, reason=reason)


def _save_model(session: Session[Tuning], winner: Entry, folder: Path) -> None:
    session.say("Saving the model")
    try:
        session.record.artifact = session.bench.save(winner, folder)
    except (HotlapError, OutOfTime) as error:
        cause = str(error).partition("\n")[0] or "the budget ran out"
        session.record.notes.append(
            f"No model file was saved ({cause}). hotlap.apply(recipe, workload) still works."
        )
