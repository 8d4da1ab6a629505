"""The findings as shares of the whole job."""

import re
from collections.abc import Sequence

from hotlap.report import charts, text
from hotlap.report.charts.bars import Share
from hotlap.report.document import Cell, Section, Table
from hotlap.results.profile import Finding
from hotlap.results.schema import WholeJob

_TITLE = "The waste that was found"
_MOST_ROWS, _BAR_WIDTH = 6, 20
_VISIBLE = 0.01
_OVERLAP = "Two findings can be about the same work, so the shares don't add up."


def saving(finding: Finding) -> float:
    """The share of the time that its fix is predicted to save."""
    return 1 - 1 / (finding.gain or finding.max_gain or 1)


def sentences_of(finding: Finding) -> list[str]:
    """What is wrong comes first, and then any advice."""
    return re.split(r"\. (?=[A-Z])", finding.message.removesuffix("."))


def waste_of_job(findings: Sequence[Finding], job: WholeJob | None) -> list[Section]:
    if job is None:
        return waste_of_steps(findings, 1.0)
    apart = [
        Share(
            "set-up", "Imports and set-up, before the first step", job.setup_seconds / job.seconds
        ),
        Share("validation", "Validation", (job.validation_seconds or 0.0) / job.seconds),
    ]
    in_steps = 1 - sum(each.share for each in apart)
    return _sections(findings, in_steps, apart, "the whole job")


def waste_of_steps(findings: Sequence[Finding], in_steps: float) -> list[Section]:
    """Where the job's length is unknown. What is not `in_steps` is validation."""
    return _sections(findings, in_steps, [], "the job after its set-up")


def share_of_job(finding: Finding, in_steps: float) -> Share:
    # A script's own lines are already shares of the steps and the validation together.
    scale = 1.0 if finding.code.startswith("script-") else in_steps
    saved = scale * saving(finding)
    share = max(scale * min(finding.share or 0.0, 1.0), saved)
    return Share(finding.code, sentences_of(finding)[0], share, saved, finding.recipe)


def _sections(
    findings: Sequence[Finding], in_steps: float, apart: list[Share], whole: str
) -> list[Section]:
    rows = [share_of_job(each, in_steps) for each in findings if each.share and each.gain]
    rows = [row for row in rows[:_MOST_ROWS] if row.saved >= _VISIBLE]
    if not rows:
        return []
    overlap = [_OVERLAP] if len(rows) > 1 else []
    rows += [row for row in apart if row.share >= _VISIBLE]
    chart = charts.waste_chart(rows, f"Each finding's share of {whole}")
    body: list[list[Cell | str]] = [
        [row.name, _bar(row), f"{row.share:.0%}", f"{row.saved:.0%}" if row.saved else "", row.fix]
        for row in rows
    ]
    table = Table(["Finding", "", "Takes", "Could save", "With"], "llrrl", body)
    about = text.sentences(f"Shares of {whole}; the savings are predictions.", *overlap)
    return [
        Section(_TITLE, [chart, *overlap], "html", is_beside_answer=True),
        Section(_TITLE, [table.without_empty_columns(), about], "terminal", is_beside_answer=True),
    ]


def _bar(row: Share) -> str:
    return ("█" * round(_BAR_WIDTH * row.saved)).ljust(round(_BAR_WIDTH * row.share), "░")
