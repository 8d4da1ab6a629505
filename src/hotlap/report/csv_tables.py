"""A result's tables as CSV, with plain numbers in base units."""

import csv
import io
from collections.abc import Iterable, Mapping

from msgspec.structs import asdict

from hotlap.recipe import label
from hotlap.report.text import layer_name, printable, shape
from hotlap.report.variants import named
from hotlap.results.layer_changes import LayerChange, Work
from hotlap.results.models import Footprint, SavedModel
from hotlap.results.profile import PHASES, Layer, Phases
from hotlap.results.schema import (
    AnyRecord,
    Comparison,
    Export,
    Measured,
    Profile,
    Training,
    Tuning,
    Variant,
)
from hotlap.results.training import Epoch
from hotlap.stats.speedup import Speedup

Row = Mapping[str, object]


def tables_of(record: AnyRecord) -> dict[str, list[Row]]:
    if isinstance(record, Profile):
        return _profile_tables(record)
    if isinstance(record, Training):
        epochs = [_epoch(n, epoch) for n, epoch in enumerate(record.epochs, 1)]
        return {"epochs.csv": epochs} | _model_tables(record.models)
    if isinstance(record, Export):
        return _model_tables(record.models)
    return _comparison_tables(record)


def change_rows(layers: Iterable[LayerChange]) -> list[Row]:
    """Of `diff`."""
    return [
        {"path": row.path, "change": row.change, "relative_time": row.relative_time}
        | {
            f"{name}_{side}": work and getattr(work, name)
            for name in Work.__struct_fields__
            for side, work in (("before", row.before), ("after", row.after))
        }
        for row in layers
    ]


def _model_tables(models: list[SavedModel]) -> dict[str, list[Row]]:
    rows: list[Row] = [
        {
            "name": model.name,
            "file": model.artifact and model.artifact.file,
            **_footprint(model.footprint),
            "output_error": max(model.errors.values(), default=None),
            "metric": model.score and model.score.value,
            "reason": model.reason,
        }
        for model in models
    ]
    return {"models.csv": rows} if rows else {}


def _footprint(footprint: Footprint | None) -> dict[str, object]:
    return {name: footprint and getattr(footprint, name) for name in Footprint.__struct_fields__}


def _epoch(number: int, epoch: Epoch) -> Row:
    figures = {name: value for name, value in asdict(epoch).items() if name != "phases"}
    return {"epoch": number} | figures | _phases(epoch.phases)


def _phases(phases: Phases | None) -> dict[str, object]:
    return {f"{phase}_seconds": phases and getattr(phases, phase) for phase in PHASES}


def _comparison_tables(record: Comparison) -> dict[str, list[Row]]:
    rows = [_variant(name, row) for name, row in named(record.baseline, record.variants)]
    if isinstance(record, Tuning) and record.best:
        rows.append(_variant("best", record.best))
    inference: list[Row] = [
        {"name": name, **asdict(each), **_speedup(each.speedup)}
        for name, row in named(record.baseline, record.variants)
        for each in row.inference
    ]
    return {"variants.csv": rows} | ({"inference.csv": inference} if inference else {})


def _speedup(speedup: Speedup | None) -> dict[str, object]:
    return {
        "speedup": speedup and speedup.value,
        "speedup_low": speedup and speedup.low,
        "speedup_high": speedup and speedup.high,
    }


def _profile_tables(profile: Profile) -> dict[str, list[Row]]:
    def layer(row: Layer) -> Row:
        return asdict(row) | {
            "input_shapes": " ".join(map(shape, row.input_shapes)),
            "output_shapes": " ".join(map(shape, row.output_shapes)),
            "limit": row.limit and row.limit.bound,
            "share_of_limit": row.limit and row.limit.share,
        }

    nodes: list[Row] = [asdict(node) | {"layers": "; ".join(node.layers)} for node in profile.nodes]
    return ({"nodes.csv": nodes} if nodes else {}) | {
        "phases.csv": [{"phase": p, "seconds": getattr(profile.phases, p)} for p in PHASES],
        "layers.csv": [layer(row) for row in profile.layers],
        "calls.csv": [{"call": n} | asdict(row) for n, row in enumerate(profile.calls, 1)],
        "operators.csv": [
            asdict(row) | {"layers": "; ".join(map(layer_name, row.layers))}
            for row in profile.operators
        ],
    }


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
    return {
        "name": name,
        "recipe": label(row.recipe) if row.recipe else "",
        "verdict": variant and variant.verdict,
        **_speedup(variant.speedup if variant else None),
        "seconds": row.seconds,
        "samples": row.samples,
        "samples_per_second": row.samples_per_second,
        "p50_seconds": row.latency and row.latency.p50,
        "p90_seconds": row.latency and row.latency.p90,
        "p99_seconds": row.latency and row.latency.p99,
        **_phases(row.phases),
        "peak_bytes": row.peak_bytes,
        "startup_seconds": row.startup_seconds,
        "recompile_seconds": row.recompile_seconds,
        "payback_steps": variant and variant.payback_steps,
        "metric": row.metric,
        "epoch_seconds": row.trained and row.trained.epoch_seconds,
        "training_seconds": row.trained and row.trained.total_seconds,
        "metric_error": row.trained and row.trained.score and row.trained.score.error,
        "reason": variant and variant.reason,
        "check": variant and variant.check,
        **_footprint(row.footprint),
        "tokens_per_second": row.tokens_per_second,
    }
