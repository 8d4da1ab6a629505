"""The reports of `compare` and `tune`."""

from collections.abc import Sequence

import msgspec

from hotlap.recipe import label
from hotlap.report import charts, text
from hotlap.report.document import Block, Cell, Document, Facts, Listing, Section, Table
from hotlap.report.framing import findings_section, framed
from hotlap.report.models import footprint_cells
from hotlap.results.schema import Best, Comparison, Measured, Sweep, Tuning, Variant

_TONES = {"faster": "good", "slower": "bad", "rejected": "bad", "failed": "bad"}
_READING = (
    "Speed-ups are per sample, with 95% intervals. faster and slower need the whole interval "
    "beyond ±2%; unresolved means that no difference was shown."
)


def comparison_document(record: Comparison) -> Document:
    rows = record.variants
    sections = [
        Section("Speed", [charts.speedup_chart(rows), _speed_table(record, rows), _READING]),
        *(_sweep_section(record, sweep) for sweep in record.sweeps if sweep.variants),
        *_trained_sections(record),
        Section("Phases", [_phase_table(record.baseline, rows)]),
        Section("Costs", [_cost_table(record.baseline, rows)]),
        Section("Checks, and what ran", [_details(rows)]),
    ]
    faster = [(row.speedup.value, row) for row in rows if row.verdict == "faster" and row.speedup]
    answer = "No variant is shown to be faster than the baseline."
    if faster:
        _, top = max(faster, key=lambda pair: pair[0])
        answer = f"Fastest: {top.name}, {_gain(record, top)}"
    return framed(record, answer, sections)


def tuning_document(record: Tuning) -> Document:
    best = record.best
    # With spaces, so that long names wrap between their settings.
    rows = [msgspec.structs.replace(v, name=v.name.replace(",", ", ")) for v in record.variants]
    sections = [findings_section(record.findings, only="html")] if record.findings else []
    if rows:
        caveat = (
            "These quick looks steered the search; only the winner's figure is final. "
            "The machine's speed drifts between them, so compare speed-ups, not step times."
        )
        tried: list[Block] = [charts.speedup_chart(rows), _speed_table(record, rows), caveat]
        if stopped := [row for row in rows if row.speedup is None]:
            tried.append(_details(stopped))
        sections.append(Section("What was tried", tried))
    if record.untried:
        sections.append(Section("Not tried", [Facts(list(record.untried.items()))]))
    if rows:
        costs = _cost_table(record.baseline, rows)
        timed = _details([row for row in rows if row.speedup])
        sections.append(Section("Costs and checks of each", [costs, timed], only="html"))
    if best is None:
        return framed(record, "No winner was confirmed.", sections)
    if best.speedup is None:
        return framed(record, f"Keep the baseline: {best.reason}.", sections)
    sections[:0] = _winner_sections(record, best)
    return framed(record, f"Use {best.name}: {_gain(record, best)}", sections)


def _gain(record: Comparison, row: Variant) -> str:
    assert row.speedup
    gain = (
        f"{row.speedup.value:.2f}× faster than the baseline "
        f"(95% interval {row.speedup.low:.2f} to {row.speedup.high:.2f})."
    )
    if record.accuracy_checked and row.metric is not None:
        ours, theirs = (
            text.metric(record.metric_name, each.metric) for each in (row, record.baseline)
        )
        gain += f" Held-out {record.metric_name}: {ours}, against {theirs}."
    return gain + (" It changes what the model learns." if row.risk == "model-changing" else "")


def _winner_sections(record: Tuning, best: Best) -> list[Section]:
    tuned = [msgspec.structs.replace(best, name="tuned")]
    measured = (
        f"Measured again after the search, in {len(best.timings)} fresh pair(s) of processes."
    )
    contributions = [
        (
            f"{each.knob}={each.value}",
            text.ratio(each.speedup),
            "against the recipe without it" if each.method == "left out" else "when it was added",
        )
        for each in best.contributions
    ]
    return [
        Section(
            "The winner",
            [
                _speed_table(record, tuned),
                _phase_table(record.baseline, tuned),
                _cost_table(record.baseline, tuned),
                measured,
                _details(tuned),
                Table(["Setting", "Contributes", "Measured"], "lrl", contributions),
            ],
        ),
        Section("The same in plain PyTorch", [Listing(best.code)]),
    ]


def _speed_table(record: Comparison, rows: Sequence[Variant]) -> Table:
    def figures(row: Measured) -> list[str]:
        speed = text.significant(row.samples_per_second) if row.samples_per_second else ""
        metric, training = text.metric(record.metric_name, row.metric), ["", ""]
        if trained := row.trained:
            metric = text.score(trained.score)
            training = [text.duration(trained.epoch_seconds), text.duration(trained.total_seconds)]
        return [text.duration(row.seconds), speed, *training, metric]

    base = record.baseline
    name = f"baseline ({label(base.recipe)})" if base.recipe else "baseline"
    body: list[list[Cell | str]] = [[name, "", "", *figures(base)]]
    for row in rows:
        verdict = Cell(row.verdict, _TONES.get(row.verdict, "dim"))
        body.append([row.name, verdict, text.ratio(row.speedup), *figures(row)])
    metric = (record.metric_name or "metric").capitalize()
    headers = ["Variant", "Verdict", "Speed-up", "Step", "Samples/s", "Epoch", "Total", metric]
    return Table(headers, "llrrrrrr", body).without_empty_columns()


def _trained_sections(record: Comparison) -> list[Section]:
    sizes = [each.batch_size for each in record.baseline.inference]

    def cells(name: str, row: Measured) -> list[str]:
        found = {each.batch_size: each for each in row.inference}
        times = [
            f"{text.duration(each.seconds)}  {text.ratio(each.speedup)}".strip() if each else ""
            for each in map(found.get, sizes)
        ]
        memory = text.memory(found[sizes[-1]].peak_bytes) if sizes[-1] in found else ""
        score = text.score(row.trained and row.trained.score)
        return [name, *times, memory, text.memory(row.peak_bytes), score]

    if not sizes:
        return []
    headers = ["Variant", *(f"Batch {size}" for size in sizes), f"Memory at {sizes[-1]}"]
    headers += ["Memory in training", (record.metric_name or "metric").capitalize()]
    rows = [cells("baseline", record.baseline), *(cells(v.name, v) for v in record.variants)]
    table = Table(headers, "l" + "r" * (len(headers) - 1), rows)
    return [Section("Inference of each trained model", [table.without_empty_columns()])]


def _phase_table(baseline: Measured, rows: Sequence[Variant]) -> Table:
    """Means, where the step time is a geometric mean, so the total may be a little higher."""
    body = []
    for name, row in [("baseline", baseline), *((row.name, row) for row in rows)]:
        if phases := row.phases:
            body.append([name, *text.main_phases(phases), text.duration(phases.total)])
    headers = ["Variant", "Data", "Forward", "Backward", "Optimizer", "Total"]
    return Table(headers, "lrrrrr", body).without_empty_columns()


def _cost_table(baseline: Measured, rows: Sequence[Variant]) -> Table:
    def costs(name: str, row: Measured, payback: int | None) -> list[str]:
        latency = msgspec.structs.astuple(row.latency) if row.latency else (None,) * 3
        return [
            name,
            *map(text.duration, latency),
            text.memory(row.peak_bytes),
            *footprint_cells(row.footprint),
            "" if row.startup_seconds is None else f"{row.startup_seconds:.1f} s",
            f"{row.recompile_seconds:.1f} s" if row.recompile_seconds else "",
            "" if payback is None else f"{payback:,} steps" if payback > 1 else "at once",
        ]

    body = [costs("baseline", baseline, None)]
    body += [costs(row.name, row, row.payback_steps) for row in rows if row.speedup]
    headers = [
        "Variant",
        "p50",
        "p90",
        "p99",
        "Peak memory",
        "File",
        "Integer kernels",
        "Start-up",
        "Recompiling",
        "Pays back",
    ]
    return Table(headers, "lrrrrrrrrr", body).without_empty_columns()


def _details(rows: Sequence[Variant]) -> Facts:
    def lines(row: Variant) -> list[str]:
        found = [row.reason] if row.verdict != "faster" else []
        found += [f"{row.risk}: {row.check}"] if row.check else []
        return found + [
            f"{k}: {effect}" for k, effect in row.effects.items() if effect not in "".join(found)
        ]

    return Facts([(row.name, "\n".join(lines(row))) for row in rows])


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
    if sweep.sweet_spot is not None:
        blocks.insert(0, charts.sweep_chart(rows, sweep.knob, sweep.sweet_spot))
        why = "the smallest within 5% of the best throughput"
        why = why if isinstance(sweep.sweet_spot, int) else "the fastest"
        blocks.append(f"Sweet spot: {sweep.knob}={sweep.sweet_spot}, {why}.")
    if sweep.stopped:
        blocks.append(f"The sweep stopped at {sweep.stopped}")
    return Section(f"Sweep of {sweep.knob}", blocks)
