"""A result's tables as CSV, with plain numbers in base units."""

import csv
import io
from collections.abc import Iterable, Mapping

from hotlap.recipe import label
from hotlap.report.text import printable
from hotlap.results.schema import Comparison, Measured, Tuning, Variant

Row = Mapping[str, object]


def comparison_tables(record: Comparison) -> dict[str, list[Row]]:
    rows = [_variant("baseline", record.baseline), *(_variant(v.name, v) for v in record.variants)]
    if isinstance(record, Tuning) and record.best:
        rows.append(_variant("best", record.best))
    return {"variants.csv": rows}


def to_csv(rows: Iterable[Row], data: str) -> str:
    """Each row ends with the data's name, so that it still says so when it is pasted elsewhere."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow([*row, "data"])
        writer.writerow(map(_as_text, [*row.values(), data]))
    return "\ufeff" + buffer.getvalue()  # without the mark, Excel misreads UTF-8


def _as_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    value = printable(value)
    # A spreadsheet would run these as formulas.
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def _variant(name: str, row: Measured) -> Row:
    variant = row if isinstance(row, Variant) else None
    speedup = variant and variant.speedup
    return {
        "name": name,
        "recipe": label(row.recipe) if row.recipe else "",
        "verdict": variant and variant.verdict,
        "speedup": speedup and speedup.value,
        "speedup_low": speedup and speedup.low,
        "speedup_high": speedup and speedup.high,
        "seconds": row.seconds,
        "samples": row.samples,
        "samples_per_second": row.samples_per_second,
        "p50_seconds": row.latency and row.latency.p50,
        "p90_seconds": row.latency and row.latency.p90,
        "p99_seconds": row.latency and row.latency.p99,
        "peak_bytes": row.peak_bytes,
        "startup_seconds": row.startup_seconds,
        "recompile_seconds": row.recompile_seconds,
        "payback_steps": variant and variant.payback_steps,
        "metric": row.metric,
        "reason": variant and variant.reason,
        "check": variant and variant.check,
    }
