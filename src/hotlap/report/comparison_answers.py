"""What the reports of `compare` and `tune` open with: one sentence, and what it rests on."""

from collections.abc import Iterable

from hotlap.report import text
from hotlap.report.whole_job import shortened, whole_job_sentence
from hotlap.results.schema import Best, Comparison, Measured, Tuning, Variant


def fastest(rows: Iterable[Variant]) -> Variant | None:
    shown = [(v.speedup.value, v) for v in rows if v.verdict == "faster" and v.speedup]
    return max(shown, key=lambda pair: pair[0])[1] if shown else None


def comparison_answer(record: Comparison) -> tuple[str, str]:
    if record.against is not None:
        return text.sentences(_versions(record), _gate(record)), ""
    if (top := fastest(record.variants)) is None:
        missing = sum(row.verdict == "unavailable" for row in record.variants)
        among = f" ({missing} of {len(record.variants)} can't run here)" if missing else ""
        found = f"No variant is shown to be faster than the baseline{among}."
        return found, _bound(record.baseline)
    found, estimate, other = f"Fastest: {top.name}, {_speedup(top)}", "", ""
    if top.whole_job and top.whole_job.cached_share is not None:
        estimate = whole_job_sentence(record.baseline, top)
        if times := shortened(record.baseline, top):
            found += f", which cuts the whole job from about {times[0]} to {times[1]}"
    safe = fastest(row for row in record.variants if row.risk != "model-changing")
    if safe and safe is not top:
        gain = text.ratio(safe.speedup)
        other = f"The fastest that doesn't change the model is {safe.name}: {gain}."
    explanation = text.sentences(_checks(record, top), estimate, other, _bound(record.baseline))
    return f"{found}{_warning(top)}.", explanation


def tuning_answer(record: Tuning) -> tuple[str, str]:
    best, grounds = record.best, []
    if best is None:
        found = "No winner was confirmed."
    elif best.verdict == "inconclusive":
        found = f"Inconclusive: {best.reason}."
    elif best.speedup is None:
        found = f"Keep the baseline: {best.reason}."
    else:
        found = f"Use {text.spaced(best.name)} to {_saving(record, best)}{_warning(best)}."
        estimate = whole_job_sentence(record.baseline, best)
        grounds = [f"Its steps are {_speedup(best)}.", _checks(record, best), estimate]
    if record.budget_needed:
        purpose = "cover the untried settings" if best and best.speedup else "be enough"
        grounds.append(f"A --budget of about {record.budget_needed:.0f} s should {purpose}.")
    return found, text.sentences(*grounds, _bound(record.baseline))


def _saving(record: Tuning, best: Best) -> str:
    """On as much of the job as is known."""
    assert best.speedup
    if times := shortened(record.baseline, best):
        return f"cut the whole job from about {times[0]} to {times[1]}"
    if best.saved_seconds and record.job_steps and record.baseline.seconds:
        before = record.job_steps * record.baseline.seconds
        return (
            f"save about {text.long_duration(best.saved_seconds)} of the "
            f"{text.long_duration(before)} that the job spends in its "
            f"{text.plural(record.job_steps, 'step')}"
        )
    share = f"save {text.saving(1 - 1 / best.speedup.value)} of the job's time"
    if best.payback_steps and best.payback_steps > 1:
        return f"{share}, once its start-up has paid back after {best.payback_steps:,} steps"
    return f"{share} after its set-up"


def key_figures(record: Comparison, row: Variant | None) -> list[tuple[str, str]]:
    """The baseline's figures, and what the row that the answer is about makes of them."""
    both = [record.baseline, *([row] if row else [])]

    def change(values: list[str]) -> str:
        return " → ".join(values) if all(values) else ""

    speeds = [text.significant(m.samples_per_second) if m.samples_per_second else "" for m in both]
    tokens = [text.significant(m.tokens_per_second) if m.tokens_per_second else "" for m in both]
    metrics = [text.metric(record.metric_name, each.metric) for each in both]
    return [
        ("Whole job (estimated)", " → ".join(shortened(record.baseline, row) or ())),
        ("A step's speed-up (95% interval)", text.ratio(row.speedup if row else None)),
        ("Samples a second", change(speeds)),
        (f"{'New' if record.job.generates else 'Real'} tokens a second", change(tokens)),
        ("Peak memory", change([text.memory(each.peak_bytes) for each in both])),
        (
            f"Held-out {record.metric_name}",
            change(metrics) if _is_comparable(record, both[-1]) else "",
        ),
        ("Gate", ("tripped" if record.gate.tripped else "not tripped") if record.gate else ""),
    ]


def _is_comparable(record: Comparison, row: Measured) -> bool:
    """In a run that was stopped, one may have trained for longer than the other."""
    epochs = {len(each.trained.epochs) if each.trained else 0 for each in (row, record.baseline)}
    return record.accuracy_checked and len(epochs) == 1


def _bound(baseline: Measured) -> str:
    return text.largest_phase_sentence("A step of the baseline", baseline.phases)


def _speedup(row: Variant) -> str:
    assert row.speedup
    return (
        f"{row.speedup.value:.2f}× faster than the baseline "
        f"(95% interval {row.speedup.low:.2f} to {row.speedup.high:.2f})"
    )


def _warning(row: Variant) -> str:
    return ", but it changes what the model learns" if row.risk == "model-changing" else ""


def _checks(record: Comparison, row: Variant) -> str:
    checked = f"Checked: {row.check}." if row.check else "It has not been checked."
    held_out = ""
    if _is_comparable(record, row) and row.metric is not None and not record.job.script:
        ours, theirs = (text.metric(record.metric_name, m.metric) for m in (row, record.baseline))
        held_out = f"Held-out {record.metric_name}: {ours}, against {theirs}."
    return text.sentences("" if _warning(row) else checked, held_out)


def _versions(record: Comparison) -> str:
    new, old = record.against, record.job.target
    if not record.variants:
        return f"{new} has not been timed against {old}."
    row = record.variants[0]
    if row.speedup is None or row.verdict in ("rejected", "failed", "unavailable"):
        outcome = "is slower than" if row.verdict == "slower" else "could not be compared with"
        return f"{new} {outcome} {old}: {row.reason.rstrip('.')}."
    # As a change of time, since that is what --fail-above is a limit on.
    time = row.speedup.inverse()
    change = (
        f"its time for a sample changed by {time.value - 1:+.1%} "
        f"(95% interval {time.low - 1:+.1%} to {time.high - 1:+.1%})."
    )
    outcome = {
        "faster": f"is {row.speedup.value:.2f}× faster than",
        "slower": "is slower than",
        "same": "is as fast as",
        "unresolved": "is not shown to be faster or slower than",
    }[row.verdict]
    return f"{new} {outcome} {old}: {change}"


def _gate(record: Comparison) -> str:
    if record.gate is None:
        return ""
    limit = f"{100 * record.gate.fail_above:g}%"
    if record.gate.tripped:
        return f"The gate at {limit} tripped."
    if record.status != "complete" or not any(row.speedup for row in record.variants[:1]):
        return f"The gate at {limit} has no result."
    return f"The gate at {limit} did not trip: no slowdown beyond that is shown."
