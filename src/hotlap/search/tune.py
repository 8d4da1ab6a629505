"""`tune`: search, prune, measure the winner again, and hand it back."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from hotlap.basics.defaults import PAIRS
from hotlap.errors import HotlapError
from hotlap.knobs.plain_code import plain_code
from hotlap.processes.workers import OutOfTime
from hotlap.results.schema import Best, Contribution, Tuning, Variant
from hotlap.scripts.edits import script_edits
from hotlap.search.climb import Champion
from hotlap.search.costs import Costs
from hotlap.search.ideas import Limits, gather_ideas
from hotlap.search.lineages import search
from hotlap.search.prune import as_added, prune
from hotlap.trials import rows
from hotlap.trials.entry import Entry
from hotlap.trials.race import Race, run_pairs
from hotlap.trials.session import Session

# The most that pruning and confirming get of the time that is left when the search begins.
_MOST_RESERVED = 0.4
# The share of the budget by which saving may overrun it.
_OVERRUN = 0.05


def tune(session: Session[Tuning], limits: Limits, models: Path) -> None:
    """Fill in the session's record. An inference model is saved in `models`."""
    bench, record = session.bench, session.record
    situation, baseline, budget = bench.description.situation, bench.baseline, record.budget_seconds
    costs = Costs(baseline, situation, bench.step_seconds)
    end = session.began + budget
    saving = min(costs.saving(), budget / 5)
    most_reserved = _MOST_RESERVED * max(0.0, end - saving - bench.now())

    def confirming(winner: Entry) -> float:
        return PAIRS * costs.replicate([baseline, winner]) + _scoring_seconds(session)

    def search_deadline(best: Champion) -> float:
        pruning = costs.replicate([best.entry] * (len(best.evidence) + 1))
        return end - saving - min(confirming(best.entry) + pruning, most_reserved)

    ideas, record.untried = gather_ideas(baseline.recipe, situation, limits, record.findings)
    champions = search(session, costs, ideas, search_deadline)
    winner, row, race = champions[-1].entry, None, None
    if winner is not baseline:
        bench.close(baseline)
        bench.deadline = end - saving - min(confirming(winner), 0.7 * most_reserved)
        winner, contributions = prune(session, costs, champions[-1])
        bench.deadline = end - saving
        race = _confirm(session, winner)
        row = session.row(race.entries[0], race)
        # The winner meets all the held-out data only now. If that breaks it, the one before stands.
        for earlier in champions[-2:0:-1]:
            if row is None or row.speedup:
                break
            record.notes.append(
                f"{winner.name} won the search, but then {row.verdict}: {row.reason}"
            )
            winner, contributions = earlier.entry, as_added(earlier)
            race = _confirm(session, winner)
            row = session.row(race.entries[0], race)
    session.update()
    bench.close(baseline)

    if row and race and row.verdict == "faster":
        record.baseline = rows.baseline_row(baseline, race.replicates, session.mode)
        record.best = _best(session, row, contributions)
    else:
        record.best = _nothing_gained(record, winner if winner is not baseline else None, row)
        winner = baseline
    if bench.landmarks:
        record.best.code = script_edits(record.best.recipe, situation, bench.landmarks)
    else:
        record.best.code = plain_code(record.best.recipe, situation)
    session.save()
    if session.mode == "infer" and not situation.is_script:
        bench.deadline = end + _OVERRUN * budget
        _save_model(session, winner, models)


def _scoring_seconds(session: Session[Tuning]) -> float:
    per_sample = session.bench.step_seconds / session.record.job.batch_size
    return min(session.record.metric_samples * per_sample / 4, session.record.budget_seconds / 10)


def _confirm(session: Session[Tuning], winner: Entry) -> Race:
    """The search favours lucky measurements, so none of them goes into the reported figure."""
    session.say(f"Measuring the winner again: {winner.name}")
    fresh = replace(winner, cut_short=False, peak_bytes=None)
    race = session.new_race([session.bench.baseline], [fresh], listed=False)
    session.bench.close(winner)
    race.close()
    with suppress(OutOfTime):
        run_pairs(race, PAIRS, session.bench.deadline, judge=True, say=session.say)
    race.close()
    return race


def _best(session: Session[Tuning], row: Variant, contributions: list[Contribution]) -> Best:
    best = Best(**msgspec.structs.asdict(row), contributions=contributions)
    if len(contributions) == 1 and row.speedup:
        contributions[0].speedup, contributions[0].method = row.speedup, "left out"
    # Whichever part of the recipe ran first paid for compiling or exporting; the rest reused it.
    parts = [v for v in session.record.variants if v.recipe.items() <= row.recipe.items()]
    best.startup_seconds = max(each.startup_seconds or 0.0 for each in (row, *parts))
    best.payback_steps = rows.payback_steps(best, session.record.baseline)
    return best


def _nothing_gained(record: Tuning, hopeful: Entry | None, row: Variant | None) -> Best:
    if hopeful is None and record.variants:
        reason = "nothing that was tried is shown to be faster than the baseline"
    elif hopeful is None:
        out_of_time = any("budget" in reason for reason in record.untried.values())
        reason = "the budget left no time to try anything" if out_of_time else "nothing to try"
    elif row is None:
        reason = f"{hopeful.name} looked faster, but the budget left no time to confirm it"
    else:
        reason = f"{hopeful.name} looked faster, but not when measured again: {row.reason}"
    fields = msgspec.structs.asdict(msgspec.structs.replace(record.baseline, timings=[]))
    return Best(**fields, name="baseline", verdict="same", reason=reason)


def _save_model(session: Session[Tuning], winner: Entry, folder: Path) -> None:
    session.say("Saving the model")
    try:
        session.record.artifact = session.bench.save(winner, folder)
    except (HotlapError, OutOfTime) as error:
        cause = str(error).partition("\n")[0] or "the budget ran out"
        session.record.notes.append(
            f"No model file was saved ({cause}). hotlap.apply(recipe, workload) still works."
        )
