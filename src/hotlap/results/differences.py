"""What changed between two saved runs.

They were not timed in turns, so any two times differ by the machine's drift. Counts come first,
and a layer's time is only ever judged against that of the other layers.
"""

from statistics import fmean

from msgspec import Struct
from msgspec.structs import asdict

from hotlap.recipe import label
from hotlap.results.layer_changes import LayerChange, layer_changes
from hotlap.results.profile import PHASES, Phases
from hotlap.results.schema import FORMAT, AnyRecord, Comparison, Export, Profile, Training, Tuning
from hotlap.stats.speedup import Speedup


class Side(Struct, kw_only=True):
    """The whole of one run, per step. A comparison is represented by its baseline."""

    run: str
    kind: str
    status: str
    target: str
    data: str
    generated_data: bool
    parameters: int
    forward_flops: int | None = None
    backward_flops: int | None = None
    calls: int | None = None
    saved_bytes: int | None = None
    tensor_peak_bytes: int | None = None
    peak_bytes: int | None = None
    file_bytes: int | None = None
    seconds: float | None = None
    phases: Phases | None = None
    metric_name: str | None = None
    metric: float | None = None


class Setting(Struct):
    name: str
    before: str
    after: str


class VariantChange(Struct):
    """Each speed-up is over its own run's baseline, so drift is not in it."""

    name: str
    before: Speedup | None
    after: Speedup | None


class Differences(Struct, kw_only=True, tag_field="kind", tag="diff"):
    format: int = FORMAT
    before: Side
    after: Side
    environment: list[Setting]
    job: list[Setting]
    # None unless both runs are profiles.
    layers: list[LayerChange] | None
    variants: list[VariantChange]


def differences(before: AnyRecord, after: AnyRecord, names: tuple[str, str]) -> Differences:
    layers = None
    if isinstance(before, Profile) and isinstance(after, Profile):
        layers = layer_changes(before, after)
    old, new = _speedups(before), _speedups(after)
    return Differences(
        before=_side(before, names[0]),
        after=_side(after, names[1]),
        environment=_unequal(_environment(before), _environment(after)),
        job=_unequal(_job(before), _job(after)),
        layers=layers,
        variants=[VariantChange(name, old.get(name), new.get(name)) for name in old | new],
    )


def _side(record: AnyRecord, run: str) -> Side:
    job = record.job
    side = Side(
        run=run,
        kind=record.kind,
        status=record.status,
        target=job.target,
        data=job.data,
        generated_data=job.generated_data,
        parameters=job.parameters,
    )
    if isinstance(record, Profile):
        totals = record.totals
        side.forward_flops, side.backward_flops = totals.forward_flops, totals.backward_flops
        side.calls, side.saved_bytes = len(record.calls), totals.saved_bytes
        side.tensor_peak_bytes = totals.peak_bytes
        side.seconds, side.phases = record.step.seconds, record.phases
    elif isinstance(record, Comparison):
        base = record.baseline
        side.seconds, side.phases, side.peak_bytes = base.seconds, base.phases, base.peak_bytes
        side.metric_name, side.metric = record.metric_name, base.metric
    elif record.score:
        side.metric_name, side.metric = record.score.name, record.score.value
    if isinstance(record, Training) and (epochs := record.epochs):
        side.seconds = sum(each.seconds for each in epochs) / sum(each.steps for each in epochs)
        side.peak_bytes = max(epoch.peak_bytes for epoch in epochs)
        if timed := [epoch.phases for epoch in epochs if epoch.phases]:
            side.phases = Phases(*(fmean(getattr(each, p) for each in timed) for p in PHASES))
    if isinstance(record, Training | Export):
        side.file_bytes = sum(m.footprint.file_bytes for m in record.models if m.footprint) or None
    return side


def _speedups(record: AnyRecord) -> dict[str, Speedup]:
    if not isinstance(record, Comparison):
        return {}
    rows = {row.name: row for row in record.variants}
    if isinstance(record, Tuning) and record.best:
        rows = {"the winner": record.best, **rows}
    return {name: row.speedup for name, row in rows.items() if row.speedup}


def _environment(record: AnyRecord) -> dict[str, object]:
    found = asdict(record.environment)
    # Machines of one type report a few pages more or less.
    found["memory"] = f"{found.pop('memory_bytes') / 2**30:.1f} GiB"
    packages = found.pop("packages")
    return {**found, **packages}


def _job(record: AnyRecord) -> dict[str, object]:
    job = record.job
    recipe = record.baseline.recipe if isinstance(record, Comparison) else record.recipe
    training: dict[str, object] = {}
    if isinstance(record, Training):
        training = {"optimizer": record.optimizer, "epochs": len(record.epochs)}
        training |= {"schedule": record.plan.schedule, "qat": record.plan.qat}
    return training | {
        "mode": job.mode,
        "data": job.data,
        "batch size": job.batch_size,
        "seed": job.seed,
        "recipe": label(dict(sorted(recipe.items()))),
    }


def _unequal(before: dict[str, object], after: dict[str, object]) -> list[Setting]:
    return [
        Setting(name, str(before.get(name, "none")), str(after.get(name, "none")))
        for name in before | after
        if before.get(name) != after.get(name)
    ]
