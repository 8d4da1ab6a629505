"""The report of `diff`."""

from collections.abc import Callable, Sequence

from hotlap.report import charts, text
from hotlap.report.document import Block, Cell, Document, Section, Table
from hotlap.results.differences import Differences, Setting
from hotlap.results.layer_changes import LayerChange, Work
from hotlap.results.profile import PHASES

_NAMED, _BRIEF_LAYERS = 3, 15
_DRIFT = (
    "The runs were not timed in turns, so their times also differ by the machine's drift. "
    "Trust counts and shares; to prove a change of speed, use hotlap compare OLD --against NEW."
)


def _whole(number: float) -> str:
    return f"{number:,.0f}"


def _flops(number: float) -> str:
    return text.count(number) or "0"


def _bytes(number: float) -> str:
    return text.memory(round(number))


# A field of `Side`, its name, and how it is written.
_COUNTS: list[tuple[str, str, Callable[[float], str]]] = [
    ("forward_flops", "Forward FLOPs", _flops),
    ("backward_flops", "Backward FLOPs", _flops),
    ("parameters", "Parameters", _whole),
    ("calls", "Layer calls", _whole),
    ("saved_bytes", "Saved for backward", _bytes),
    ("tensor_peak_bytes", "Tensors at the peak", _bytes),
    ("peak_bytes", "Peak memory", _bytes),
    ("file_bytes", "Saved models", _bytes),
]


def diff_document(found: Differences) -> Document:
    sections = [
        Section("Counts", [_counts(found)]),
        *_layer_sections(found.layers or []),
        Section("Phases", _phases(found)),
        Section("Speed-ups", _variants(found)),
        Section("Settings that differ", _settings([*found.job, *found.environment])),
    ]
    sides = {"A": found.before, "B": found.after}
    return Document(
        title=f"hotlap diff {found.before.run} {found.after.run}",
        subtitle=" · ".join(f"{n}: {s.kind} {s.target}, on {s.data}" for n, s in sides.items()),
        answer=text.sentences(_layers_answer(found), _counts_answer(found), _phase_answer(found)),
        notes=_warnings(found),
        sections=[section for section in sections if section.blocks],
    )


def _warnings(found: Differences) -> list[str]:
    def listed(settings: Sequence[Setting]) -> str:
        return "; ".join(f"{each.name} {each.before} → {each.after}" for each in settings)

    notes = []
    if found.environment:
        notes.append(f"Warning: the environments differ ({listed(found.environment)}).")
    if found.job:
        notes.append(f"The jobs were set up differently ({listed(found.job)}).")
    for name, side in (("A", found.before), ("B", found.after)):
        if side.status != "complete":
            notes.append(f"Run {name} did not finish: its status is {side.status}.")
    if found.before.generated_data or found.after.generated_data:
        notes.append(text.GENERATED_DATA)
    if found.layers is None:
        notes.append("Layers and FLOPs are compared only between two runs of hotlap profile.")
    return [*notes, _DRIFT]


def _layers_answer(found: Differences) -> str:
    if found.layers is None:
        return ""
    causes = [row for row in found.layers if row.change]
    if not causes:
        return "No layer's work changed."
    named = [f"{text.layer_name(row.path)} {_what(row)}" for row in causes[:_NAMED]]
    named[0] += f", and its share of the step went from {_shares(causes[0]).replace('→', 'to')}"
    more = f"{text.plural(len(causes) - _NAMED, 'more layer')} changed." if causes[_NAMED:] else ""
    return text.sentences(f"Layer {'; '.join(named)}.", more)


def _what(row: LayerChange) -> str:
    a, b = row.before, row.after
    if a is None or b is None:
        return "is new" if b else "is gone"
    flops = f"does {b.flops / a.flops:.2f}× the FLOPs" if a.flops and a.flops != b.flops else ""
    match row.change:
        case "type":
            what = f"is now {b.type}, not {a.type}"
        case "calls":
            what = f"has {text.plural(round(b.calls, 2), 'call')} a step, not {a.calls:,g}"
        case "parameters":
            what = f"has {text.plural(b.parameters, 'parameter')}, not {a.parameters:,}"
        case "time":
            return f"takes {row.relative_time:.2f}× its time, measured against the other layers"
        case _:
            return flops or f"does {_flops(b.flops)} FLOPs, not {_flops(a.flops)}"
    return f"{flops} (it {what})" if flops else what


def _counts_answer(found: Differences) -> str:
    changes = [
        f"{name[0].lower()}{name[1:]} {_change(a, b)}"
        for name, a, b, _ in _shared_counts(found)
        if _change(a, b) != "same"
    ]
    return f"From A to B: {', '.join(changes)}." if changes else "All counts are the same."


def _phase_answer(found: Differences) -> str:
    a, b = found.before.phases, found.after.phases
    if not (a and b):
        return ""
    shares = [(phase, getattr(a, phase) / a.total, getattr(b, phase) / b.total) for phase in PHASES]
    phase, before, after = max(shares, key=lambda each: abs(each[2] - each[1]))
    if abs(after - before) < 0.05:
        return "No phase's share moved by 5 points."
    return f"The share of {phase} went from {before:.0%} to {after:.0%}."


def _shared_counts(found: Differences) -> list[tuple[str, int, int, Callable[[float], str]]]:
    rows = [
        (name, getattr(found.before, field), getattr(found.after, field), written)
        for field, name, written in _COUNTS
    ]
    return [row for row in rows if None not in row and (row[1] or row[2])]


def _change(before: float, after: float) -> str:
    if before == after:
        return "same"
    if not before:
        return "new"
    change = after / before - 1
    return f"{change:+.1%}" if abs(change) >= 0.001 else f"{'+' if change > 0 else '-'}<0.1%"


def _counts(found: Differences) -> Table:
    rows: list[list[Cell | str]] = [
        [name, written(a), written(b), Cell(_change(a, b), "dim" if a == b else "")]
        for name, a, b, written in _shared_counts(found)
    ]
    old, new = found.before, found.after
    if old.metric is not None and new.metric is not None and old.metric_name == new.metric_name:
        metrics = [text.metric(old.metric_name, side.metric) for side in (old, new)]
        rows.append([f"Held-out {old.metric_name}", *metrics, ""])
    return Table(["Count", "A", "B", "Change"], "lrrr", rows)


def _layer_sections(layers: Sequence[LayerChange]) -> list[Section]:
    causes = [row for row in layers if row.change]
    shown = causes[:_BRIEF_LAYERS]
    sections = []
    if causes:
        bars = [(text.layer_name(row.path), *row.shares) for row in shown]
        blocks: list[Block] = [charts.share_change_chart(bars), _layer_table(shown)]
        if len(causes) > len(shown):
            blocks.append(f"The largest {len(shown)} of {len(causes):,} changes.")
        sections.append(Section("Layers that changed", blocks))
    if layers:
        sections.append(Section("All layers", [_layer_table(layers)], only="html"))
    return sections


def _layer_table(layers: Sequence[LayerChange]) -> Table:
    rows: list[list[Cell | str]] = [
        [
            text.layer_name(row.path),
            Cell("FLOPs" if row.change == "flops" else row.change or "", "bad"),
            _both(row, lambda work: work.type),
            _both(row, lambda work: f"{work.calls:,g}"),
            _both(row, lambda work: text.count(work.flops)),
            _both(row, lambda work: _whole(work.parameters) if work.parameters else ""),
            _both(row, lambda work: text.memory(work.saved_bytes or None)),
            _shares(row),
            f"{100 * row.share_change:+.1f}",
        ]
        for row in layers
    ]
    headers = ["Layer", "Changed", "Type", "Calls", "FLOPs", "Parameters", "Saved", "Share"]
    return Table([*headers, "Points"], "lllrrrrrr", rows).without_empty_columns()


def _both(row: LayerChange, written: Callable[[Work], str]) -> str:
    before, after = (written(work) if work else "" for work in (row.before, row.after))
    return before if before == after else f"{before or '–'} → {after or '–'}"


def _shares(row: LayerChange) -> str:
    return " → ".join(f"{share:.1%}" for share in row.shares)


def _phases(found: Differences) -> list[Block]:
    a, b = found.before.phases, found.after.phases
    if not (a and b):
        return []
    rows = []
    for phase in PHASES:
        old, new = getattr(a, phase), getattr(b, phase)
        if old or new:
            shares = (old / a.total, new / b.total)
            points = f"{100 * (shares[1] - shares[0]):+.1f}"
            times = map(text.duration, (old, new))
            rows.append([phase, *(f"{share:.1%}" for share in shares), points, *times])
    rows.append(["step", "", "", "", text.duration(a.total), text.duration(b.total)])
    headers = ["Phase", "Share in A", "Share in B", "Points", "Time in A", "Time in B"]
    return [charts.phase_chart([("A", a), ("B", b)], shares=True), Table(headers, "lrrrrr", rows)]


def _variants(found: Differences) -> list[Block]:
    rows = [[row.name, text.ratio(row.before), text.ratio(row.after)] for row in found.variants]
    about = "Each is over its own run's baseline. The counts and phases above are the baselines'."
    return [Table(["Variant", "In A", "In B"], "lrr", rows), about] if rows else []


def _settings(settings: Sequence[Setting]) -> list[Block]:
    rows = [[each.name, each.before, each.after] for each in settings]
    return [Table(["Setting", "A", "B"], "lll", rows)] if rows else []
