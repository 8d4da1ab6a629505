"""The estimate of the whole job, as a sentence and as a table."""

from collections.abc import Sequence

from hotlap.report import text
from hotlap.report.document import Block, Table
from hotlap.results.schema import Measured, Variant, WholeJob


def shortened(baseline: Measured, row: Variant | None) -> tuple[str, str] | None:
    """The job's time without and with the row's recipe, if both are known and it is a gain."""
    ours, theirs = row.whole_job if row else None, baseline.whole_job
    if ours is None or theirs is None or ours.epochs_assumed or ours.seconds >= theirs.seconds:
        return None
    return text.long_duration(theirs.seconds), text.long_duration(ours.seconds)


def whole_job_sentence(baseline: Measured, row: Variant | None) -> str:
    ours, theirs = row.whole_job if row else None, baseline.whole_job
    if ours is None:
        return ""
    if theirs is None or ours.epochs_assumed:
        return (
            f"It gains after the first epoch, and the job's length is unknown, so this is an "
            f"estimate that assumes {_epochs(ours)}."
        )
    counted = (
        "set-up but without any validation"
        if ours.validation_seconds is None
        else "set-up and validation"
    )
    if shortened(baseline, row):  # the answer has the figures
        return f"The whole job is estimated from a part of the data, with {counted}."
    return (
        f"The whole job, with {counted}, is estimated at {text.duration(ours.seconds)} "
        f"instead of {text.duration(theirs.seconds)}."
    )


def whole_job_blocks(baseline: Measured, rows: Sequence[Variant]) -> list[Block]:
    named = [("baseline", baseline.whole_job), *((row.name, row.whole_job) for row in rows)]
    jobs = [(name, job) for name, job in named if job]
    if not any(row.whole_job for row in rows):
        return []
    body = [
        [
            name,
            text.duration(job.setup_seconds),
            text.duration(job.first_epoch_seconds),
            text.duration(job.later_epoch_seconds),
            text.duration(job.validation_seconds or None),
            "" if job.cached_share is None else f"{job.cached_share:.0%}",
            text.duration(job.seconds),
        ]
        for name, job in jobs
    ]
    headers = ["Variant", "Set-up", "First epoch", "Later ones", "Validation", "Cached", "Job"]
    job = jobs[-1][1]
    note = f"These are estimates for {_epochs(job)}, from a part of the data."
    if job.epochs_assumed:
        note += " That length is assumed; tune takes the real one as --steps."
    if any(job.cached_share is not None for _, job in jobs):
        note += " With a cache, the step's time and the speed-up are means over all the epochs."
    return [Table(headers, "lrrrrrr", body).without_empty_columns(), note]


def _epochs(job: WholeJob) -> str:
    return text.plural(round(job.epochs, 1), "epoch") if job.epochs > 1 else "one epoch or less"
