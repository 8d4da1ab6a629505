"""What every kind of report opens and closes with."""

from collections.abc import Sequence
from typing import Literal

from hotlap.report import text
from hotlap.report.document import Document, Facts, Section
from hotlap.report.waste import saving
from hotlap.results.profile import Finding
from hotlap.results.schema import Record

_UNFINISHED = {
    "running": "This run had not finished. It shows what was measured so far.",
    "interrupted": "This run was interrupted. It shows what was measured until then.",
    "failed": "This run failed. It shows what was measured until then.",
}


def _promise(finding: Finding) -> str:
    if not (finding.gain or finding.max_gain):
        return ""
    share = text.saving(saving(finding), at_most=not finding.gain)
    return f" {finding.recipe or 'Fixing it'} could save {share} of a step's time."


def findings_section(
    findings: Sequence[Finding], only: Literal["terminal", "html"] | None = None
) -> Section:
    def lines(finding: Finding) -> str:
        gain = _promise(finding)
        return f"{finding.message}\nEvidence: {finding.evidence}.{gain}\n$ {finding.command}"

    return Section("Findings", [Facts([(each.code, lines(each)) for each in findings])], only)


def framed(
    record: Record,
    answer: str,
    sections: Sequence[Section],
    figures: Sequence[tuple[str, str]] = (),
    explanation: str = "",
) -> Document:
    """Sections and figures with nothing in them are left out."""
    job, environment = record.job, record.environment
    activity = "training" if job.mode == "train" else "inference"
    machine = environment.device_name
    if environment.device == "cpu":
        machine += f", {text.plural(environment.cores, 'core')}"
    notes = [_UNFINISHED[record.status]] if record.status in _UNFINISHED else []
    if job.generated_data:
        notes.append(text.GENERATED_DATA)
    packages = ", ".join(f"{name} {version}" for name, version in environment.packages.items())
    cores = text.plural(environment.cores, "usable core")
    facts = [
        ("Machine", f"{environment.cpu}, {cores}, {environment.system}"),
        ("Memory", text.memory(environment.memory_bytes)),
        ("Device", f"{environment.device} ({environment.device_name})"),
        ("Threads", str(environment.threads)),
        ("Software", f"hotlap {environment.hotlap}, Python {environment.python}, {packages}"),
        ("Model", f"{text.plural(job.parameters, 'parameter')}, seed {job.seed}"),
        ("Run", f"{record.started}, {record.elapsed_seconds:.0f} s"),
    ]
    return Document(
        title=f"hotlap {record.kind} {job.target}",
        subtitle=f"{activity}, batch {job.batch_size}, on {job.data} · {machine}",
        answer=answer,
        notes=[*notes, *record.notes],
        sections=[
            *(section for section in sections if section.blocks),
            Section("Environment", [Facts(facts)], only="html"),
        ],
        figures=[(name, value) for name, value in figures if value],
        explanation=explanation,
    )
