"""The report of `tune`."""

import re
import shlex
from collections.abc import Mapping

from msgspec.structs import replace

from hotlap import recipe
from hotlap.report import charts, text
from hotlap.report.comparison_answers import key_figures, tuning_answer
from hotlap.report.document import Block, Document, Facts, Listing, Section, Table
from hotlap.report.framing import findings_section, framed
from hotlap.report.texts import changed_text_sections
from hotlap.report.variants import (
    accuracy_sections,
    cost_table,
    details,
    phase_blocks,
    speed_table,
)
from hotlap.report.waste import waste_of_job
from hotlap.report.whole_job import whole_job_blocks
from hotlap.results.schema import Best, Contribution, Patch, Tuning

RECIPE, PATCH = "recipe.toml", "changes.patch"
# A report is drawn from the result alone, which doesn't know where it has been put.
_FOLDER = "RUN_FOLDER"
_REMEDY = re.compile(r"--\w|pip install")
_CAVEAT = (
    "These quick looks steered the search; only the winner's figure is final. "
    "The machine's speed drifts between them, so compare speed-ups, not step times."
)

_METHODS = {
    "left out": "against the recipe without it",
    "added": "when it was added",
    "together": "when they were added together",
}


def tuning_document(record: Tuning) -> Document:
    winner = record.best if record.best and record.best.speedup else None
    rows = [replace(row, name=text.spaced(row.name)) for row in record.variants]
    sections = waste_of_job(record.findings, record.baseline.whole_job)
    sections += _winner_sections(record, winner) if winner else []
    if record.findings:
        sections.append(findings_section(record.findings, only="html"))
    if rows:
        tried: list[Block] = [charts.speedup_chart(rows), speed_table(record, rows), _CAVEAT]
        if stopped := [row for row in rows if row.speedup is None]:
            tried.append(details(stopped))
        sections += [Section("What was tried", tried), *accuracy_sections(record, rows)]
    others = [row for row in rows if row.verdict == "rejected"]
    sections += changed_text_sections([winner, *others] if winner else others)
    sections += _untried_sections(record.untried)
    if timed := [row for row in rows if row.speedup]:
        each = [*phase_blocks(record.baseline, rows), cost_table(record.baseline, rows)]
        sections.append(Section("Phases, costs and checks", [*each, details(timed)], only="html"))
    answer, explanation = tuning_answer(record)
    return framed(record, answer, sections, key_figures(record, winner), explanation)


def _untried_sections(untried: Mapping[str, str]) -> list[Section]:
    """Most knobs don't suit a job. The terminal lists only what a budget, flag or install adds."""
    within_reach = {
        name: why for name, why in untried.items() if "=" in name or _REMEDY.search(why)
    }
    others = [(name, why) for name, why in untried.items() if name not in within_reach]
    return [
        Section("Not tried", [Facts(list(within_reach.items()))] if within_reach else []),
        Section("Knobs that don't apply", [Facts(others)] if others else [], only="html"),
    ]


def _contribution_rows(best: Best) -> list[tuple[str, str, str]]:
    """Settings that were measured together share a row."""
    groups: dict[object, list[Contribution]] = {}
    for each in best.contributions:
        key = text.ratio(each.speedup) if each.method == "together" else each.knob
        groups.setdefault(key, []).append(each)
    return [
        (
            ", ".join(f"{each.knob}={each.value}" for each in group),
            text.ratio(group[0].speedup),
            _METHODS[group[0].method],
        )
        for group in groups.values()
    ]


def _winner_sections(record: Tuning, best: Best) -> list[Section]:
    tuned = [replace(best, name="tuned")]
    winner: list[Block] = [
        speed_table(record, tuned),
        *whole_job_blocks(record.baseline, tuned),
        *phase_blocks(record.baseline, tuned),
        cost_table(record.baseline, tuned),
        f"Measured again after the search, in {text.plural(len(best.timings), 'fresh pair')} "
        "of processes.",
        details(tuned),
    ]
    if contributions := _contribution_rows(best):
        winner.append(Table(["Setting", "Contributes", "Measured"], "lrl", contributions))
    sections = [Section("The winner", winner), Section("The recipe", _recipe_blocks(record, best))]
    if best.code:
        title = (
            "The lines to change in the script"
            if record.job.script
            else "The same in plain PyTorch"
        )
        sections.append(Section(title, [Listing(best.code), *_patch_blocks(best.patch)]))
    return sections


def _patch_blocks(patch: Patch | None) -> list[Block]:
    if patch is None:
        return []
    what = "adds a call of hotlap.use" if patch.uses_hotlap else "does this in plain PyTorch"
    return [
        f"{PATCH} {what}. To apply it:",
        Listing(f"patch -d {shlex.quote(patch.folder)} -p1 < {_FOLDER}/{PATCH}"),
    ]


def _recipe_blocks(record: Tuning, best: Best) -> list[Block]:
    if record.job.script:
        own = ["--", *record.job.arguments] if record.job.arguments else []
        use = shlex.join(["hotlap", "run", record.job.target, "--recipe", _FOLDER, *own])
        how = "Run the script with it, unmodified:"
    else:
        use, how = f'fast = hotlap.apply("{_FOLDER}", workload)', "Apply it in your own code:"
        if record.artifact:
            use += f'\npredict = hotlap.load("{_FOLDER}")  # the saved {record.artifact.file}'
    toml = recipe.to_toml(best.recipe, record.job.mode)
    where = f"{_FOLDER} is the folder of this run. In Python, result.save(folder) makes it."
    return [Listing(toml), how, Listing(use), where]
