"""The tables and charts of variants, which `compare` and `tune` share."""

from collections.abc import Sequence

import msgspec

from hotlap.recipe import label
from hotlap.report import charts, text
from hotlap.report.document import Block, Cell, Facts, Section, Table
from hotlap.report.models import footprint_cells
from hotlap.results.schema import Comparison, Measured, Variant

TONES = {"complete": "good", "faster": "good", "failed": "bad", "slower": "bad", "rejected": "bad"}


def named(baseline: Measured, rows: Sequence[Variant]) -> list[tuple[str, Measured]]:
    return [("baseline", baseline), *((row.name, row) for row in rows)]


def speed_table(record: Comparison, rows: Sequence[Variant]) -> Table:
    def figures(row: Measured) -> list[str]:
        rates = row.samples_per_second, row.tokens_per_second
        speeds = [text.significant(rate) if rate else "" for rate in rates]
        metric, training = text.metric(record.metric_name, row.metric), ["", ""]
        if trained := row.trained:
            metric = text.score(trained.score)
            training = [text.duration(trained.epoch_seconds), text.duration(trained.total_seconds)]
        return [text.duration(row.seconds), *speeds, *training, metric]

    base = record.baseline
    name = f"baseline ({label(base.recipe)})" if base.recipe else "baseline"
    body: list[list[Cell | str]] = [[name, "", "", *figures(base)]]
    for row in rows:
        verdict = Cell(row.verdict, TONES.get(row.verdict, "dim"))
        body.append([row.name, verdict, text.ratio(row.speedup), *figures(row)])
    metric = (record.metric_name or "metric").capitalize()
    headers = ["Variant", "Verdict", "Speed-up", "Step", "Samples/s", "Tokens/s", "Epoch", "Total"]
    return Table([*headers, metric], "llrrrrrrr", body).without_empty_columns()


def phase_blocks(baseline: Measured, rows: Sequence[Variant]) -> list[Block]:
    """Means, where the step time is a geometric mean, so the total may be a little higher."""
    timed = [(name, row.phases) for name, row in named(baseline, rows) if row.phases]
    body = [
        [name, *text.main_phases(each), *map(text.duration, (each.other or None, each.total))]
        for name, each in timed
    ]
    headers = ["Variant", "Data", "Forward", "Backward", "Optimizer", "Other", "Total"]
    table = Table(headers, "lrrrrrr", body).without_empty_columns()
    return [charts.phase_chart(timed), table] if timed else []


def cost_table(baseline: Measured, rows: Sequence[Variant]) -> Table:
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


def details(rows: Sequence[Variant]) -> Facts:
    def lines(row: Variant) -> list[str]:
        found = [row.reason] if row.verdict != "faster" else []
        if row.check or row.speedup:
            found.append(f"{row.risk}: {row.check or 'only timed, and not checked'}")
        return found + [
            f"{k}: {effect}" for k, effect in row.effects.items() if effect not in "".join(found)
        ]

    return Facts([(row.name, "\n".join(lines(row))) for row in rows])


def accuracy_sections(record: Comparison, rows: Sequence[Variant]) -> list[Section]:
    """The metric against speed; and where variants were trained, against training time."""
    metric = record.metric_name or "metric"
    blocks: list[Block] = []
    ratios = [1.0, *(row.speedup.value if row.speedup else None for row in rows)]
    points, curves = [], {}
    for (name, row), ratio in zip(named(record.baseline, rows), ratios, strict=True):
        score = row.trained and row.trained.score
        # A row that was not trained has the starting weights' metric, which is no rival to theirs.
        comparable = row.trained if record.baseline.trained else record.accuracy_checked
        if ratio and row.metric is not None and comparable:
            points.append((name, ratio, row.metric, score.error if score else 0.0))
        if row.trained and (curve := charts.metric_curve(row.trained.epochs)):
            curves[name] = curve
    if len(points) > 1 and record.baseline.metric is not None:
        blocks.append(charts.accuracy_chart(points, metric))
    if curves:
        blocks.append(charts.curve_chart(curves, metric))
    return [Section(metric.capitalize(), blocks)] if blocks else []
