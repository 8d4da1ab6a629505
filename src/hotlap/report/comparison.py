"""The report of `compare`."""

from dataclasses import replace

from hotlap.report import charts, text
from hotlap.report.comparison_answers import comparison_answer, fastest, key_figures
from hotlap.report.document import Block, Cell, Document, Section, Table
from hotlap.report.framing import framed
from hotlap.report.texts import changed_text_sections
from hotlap.report.variants import (
    accuracy_sections,
    cost_table,
    details,
    named,
    phase_blocks,
    speed_table,
)
from hotlap.report.whole_job import whole_job_blocks
from hotlap.results.schema import Comparison, Measured, Sweep

_READING = (
    "Speed-ups are per sample, with 95% intervals. faster and slower need the whole interval "
    "beyond ±2%; unresolved means that no difference was shown."
)


def comparison_document(record: Comparison) -> Document:
    rows, fail_above = record.variants, record.gate.fail_above if record.gate else None
    speed: list[Block] = [speed_table(record, rows), _READING]
    if record.against is not None:
        speed[-1] = f"The baseline is {record.job.target}. {_READING}"
    if rows:
        speed.insert(0, charts.speedup_chart(rows, fail_above))
    if any(row.whole_job and row.whole_job.cached_share is not None for row in rows):
        speed += whole_job_blocks(record.baseline, rows)
    sections = [
        Section("Speed", speed),
        *(_sweep_section(record, sweep) for sweep in record.sweeps if sweep.variants),
        *accuracy_sections(record, rows),
        *_trained_sections(record),
        Section("Phases", phase_blocks(record.baseline, rows)),
        Section("Costs", [cost_table(record.baseline, rows)]),
        Section("Checks, and what ran", [details(rows)] if rows else []),
        *changed_text_sections(rows),
    ]
    subject = rows[0] if record.against is not None and rows else fastest(rows)
    answer, explanation = comparison_answer(record)
    document = framed(record, answer, sections, key_figures(record, subject), explanation)
    if record.against is not None:
        return replace(document, title=f"{document.title} against {record.against}")
    return document


def _trained_sections(record: Comparison) -> list[Section]:
    sizes = [each.batch_size for each in record.baseline.inference]

    def cells(name: str, row: Measured) -> list[str]:
        found = {each.batch_size: each for each in row.inference}
        times = [
            f"{text.duration(each.seconds)}  {text.ratio(each.speedup)}".strip() if each else ""
            for each in map(found.get, sizes)
        ]
        memory = text.memory(found[sizes[-1]].peak_bytes) if sizes[-1] in found else ""
        score = text.score(row.trained.score if row.trained else None)
        return [name, *times, memory, text.memory(row.peak_bytes), score]

    if not sizes:
        return []
    headers = ["Variant", *(f"Batch {size}" for size in sizes), f"Memory at {sizes[-1]}"]
    headers += ["Memory in training", (record.metric_name or "metric").capitalize()]
    rows = [cells(name, row) for name, row in named(record.baseline, record.variants)]
    table = Table(headers, "l" + "r" * (len(headers) - 1), rows)
    return [Section("Inference of each trained model", [table.without_empty_columns()])]


def _sweep_section(record: Comparison, sweep: Sweep) -> Section:
    rows = [row for row in record.variants if row.name in sweep.variants]
    body: list[list[Cell | str]] = [
        [
            str(row.recipe[sweep.knob]),
            text.significant(row.samples_per_second) if row.samples_per_second else "",
            text.memory(row.peak_bytes),
            Cell("sweet spot", "good")
            if row.recipe[sweep.knob] == sweep.sweet_spot
            else Cell("" if row.speedup else row.verdict, "dim"),
        ]
        for row in rows
    ]
    blocks: list[Block] = [Table([sweep.knob, "Samples/s", "Peak memory", ""], "rrrl", body)]
    if any(row.samples_per_second for row in rows):
        blocks.insert(0, charts.sweep_chart(rows, sweep.knob, sweep.sweet_spot))
    if sweep.sweet_spot is not None:
        why = "the smallest within 5% of the best throughput"
        why = why if isinstance(sweep.sweet_spot, int) else "the fastest"
        blocks.append(f"Sweet spot: {sweep.knob}={sweep.sweet_spot}, {why}.")
    if sweep.stopped:
        blocks.append(f"The sweep stopped at {sweep.stopped}")
    return Section(f"Sweep of {sweep.knob}", blocks)
