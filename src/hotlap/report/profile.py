"""The report of `profile`."""

from collections import defaultdict
from collections.abc import Sequence

from hotlap.recipe import label
from hotlap.report import charts, text
from hotlap.report.document import Block, Cell, Document, Facts, Section, Table
from hotlap.report.framing import findings_section, framed
from hotlap.report.models import node_sections
from hotlap.report.ranks import ranks_sections
from hotlap.results.profile import PHASES, CallRow, Layer, Limit, Operator
from hotlap.results.schema import Profile

_TERMINAL_LAYERS = 30
_TERMINAL_ROWS = 8


def profile_document(profile: Profile) -> Document:
    tree_help = "Times include a layer's children; Own is without them. ± is the spread over steps."
    hot = [(number, call) for number, call in enumerate(profile.calls, 1) if call.hot]
    sections = [
        Section("Phases", _phases(profile)),
        *ranks_sections(profile.ranks),
        *node_sections(profile.nodes),
        Section("Layers", [_tree(profile, brief=True), _accounting(profile)], only="terminal"),
        Section("By type", [_by_type(profile, _TERMINAL_ROWS)], only="terminal"),
        Section("By type", [_by_type(profile, None)], only="html"),
        Section("Call order", [charts.call_order_chart(profile.calls)], only="html"),
        Section("Hot calls", [_calls(profile, hot) if hot else "No single call stands out."]),
        Section("Operators", [operator_table(profile.operators[:_TERMINAL_ROWS])], only="terminal"),
        Section("Memory", _memory(profile)),
        Section("Roofline", _roofline(profile)),
        Section(
            "Layers", [tree_help, _accounting(profile), _tree(profile, brief=False)], only="html"
        ),
        Section("All calls", [_calls(profile, list(enumerate(profile.calls, 1)))], only="html"),
        Section("Operators", [operator_table(profile.operators)], only="html"),
    ]
    if profile.findings:
        sections.insert(1, findings_section(profile.findings, only="html"))
        sections.append(findings_section(profile.findings, only="terminal"))
    step, phases = profile.step, profile.phases
    largest = max(PHASES, key=lambda phase: getattr(phases, phase))
    answer = (
        f"A step takes {text.duration(step.seconds)} "
        f"({text.significant(step.samples / step.seconds)} samples a second), "
        f"{getattr(phases, largest) / phases.total:.0%} of it in {largest}."
    )
    return framed(profile, " ".join([answer, *(f.message for f in profile.findings[:1])]), sections)


def operator_table(operators: Sequence[Operator]) -> Table:
    rows = [
        [
            operator.name + (" (kernel)" if operator.kernel else ""),
            f"{operator.calls:,.0f}",
            text.duration(operator.own_seconds),
            text.duration(operator.total_seconds),
            ", ".join(map(text.layer_name, list(operator.layers)[:3])),
        ]
        for operator in operators
    ]
    return Table(["Operator", "Calls", "Own", "Total", "Mostly from"], "lrrrl", rows)


def _share(part: float, whole: float, tone: str = "") -> Cell:
    share = part / whole if whole else 0.0
    return Cell(f"{share:.1%}", tone, bar=share)


def _time(seconds: float) -> str:
    return text.duration(seconds) if seconds else ""


def _phases(profile: Profile) -> list[Block]:
    phases = profile.phases
    rows: list[list[Cell | str]] = [
        [phase, text.duration(seconds), _share(seconds, phases.total)]
        for phase in PHASES
        if (seconds := getattr(phases, phase))
    ]
    rows.append(["step", text.duration(phases.total), ""])
    if profile.validation_seconds:
        rows.append(["validation, besides", text.duration(profile.validation_seconds), ""])
    blocks: list[Block] = [Table(["Phase", "Time", "Share"], "lrr", rows)]
    if profile.recipe:
        blocks.append(Facts([("recipe", label(profile.recipe)), *profile.effects.items()]))
    return blocks


def _accounting(profile: Profile) -> str:
    left = profile.totals.unattributed_seconds / profile.step.seconds
    note = (
        f"Means of {profile.step.count:,} steps. Timing layers changed the step by "
        f"{profile.overhead:+.1%}; their own times and the other phases add up to "
        f"{1 - left:.1%} of an untimed step."
    )
    if profile.without_formula:
        note += f" FLOPs leave out {', '.join(profile.without_formula)}."
    return note


def _tree(profile: Profile, brief: bool) -> Table:
    layers, step = profile.layers, profile.attributed_seconds

    def total(layer: Layer) -> float:
        return layer.forward_seconds + layer.backward_seconds

    def spread(seconds: float, deviation: float) -> str:
        return _time(seconds) + (f" ±{deviation / seconds:.0%}" if seconds and not brief else "")

    # A parent takes at least as long as its children, so this keeps whole branches.
    shown = sorted(layers, key=total, reverse=True)[: _TERMINAL_LAYERS if brief else None]
    paths = {layer.path for layer in shown}
    depth: dict[str | None, int] = {None: -1}
    rows: list[list[Cell | str]] = []
    for layer in layers:
        depth[layer.path] = depth[layer.parent] + 1
        if layer.path in paths:
            shapes = [
                " ".join(map(text.shape, s)) for s in (layer.input_shapes, layer.output_shapes)
            ]
            details = [
                f"{layer.calls:,g}",
                f"{layer.parameters:,}" if layer.parameters else "",
                text.memory(layer.saved_bytes or None),
                " → ".join(shapes) if any(shapes) else "",
            ]
            rows.append(
                [
                    " " * min(depth[layer.path], 12) + text.layer_name(layer.path),
                    Cell(layer.type + (f" ({layer.block})" if layer.block else ""), "dim"),
                    spread(layer.forward_seconds, layer.forward_spread),
                    spread(layer.backward_seconds, layer.backward_spread),
                    "" if brief else _time(layer.own_seconds),
                    _share(total(layer), step),
                    text.count(layer.forward_flops + layer.backward_flops),
                    *([""] * len(details) if brief else details),
                ]
            )
    title = "Layer" if len(rows) == len(layers) else f"Layer ({len(rows)} of {len(layers):,})"
    headers = [title, "Type", "Forward", "Backward", "Own", "Share", "FLOPs"]
    headers += ["Calls", "Parameters", "Saved", "Shapes"]
    return Table(headers, "llrrrrrrrrl", rows).without_empty_columns()


def _by_type(profile: Profile, most: int | None) -> Table:
    groups: defaultdict[str, list[Layer]] = defaultdict(list)
    for layer in profile.layers:
        groups[layer.type].append(layer)
    ranked = sorted(groups.items(), key=lambda item: -sum(layer.own_seconds for layer in item[1]))
    rows: list[list[Cell | str]] = [
        [
            name,
            f"{sum(layer.calls for layer in layers):,g}",
            _time(sum(layer.own_forward_seconds for layer in layers)),
            _time(sum(layer.own_backward_seconds for layer in layers)),
            _share(sum(layer.own_seconds for layer in layers), profile.attributed_seconds),
            text.count(sum(layer.own_flops for layer in layers)),
        ]
        for name, layers in ranked[:most]
    ]
    headers = ["Type", "Calls", "Own forward", "Own backward", "Share", "FLOPs"]
    return Table(headers, "lrrrrr", rows).without_empty_columns()


def _calls(profile: Profile, numbered: Sequence[tuple[int, CallRow]]) -> Table:
    rows: list[list[Cell | str]] = [
        [
            str(number),
            Cell(text.layer_name(call.path), "bad" if call.hot else ""),
            call.type,
            _time(call.forward_seconds),
            _time(call.backward_seconds),
            _share(call.forward_seconds + call.backward_seconds, profile.attributed_seconds),
            Cell("hot" if call.hot else "", "bad"),
        ]
        for number, call in numbered
    ]
    headers = ["Call", "Layer", "Type", "Forward", "Backward", "Share", ""]
    return Table(headers, "rllrrrl", rows).without_empty_columns()


def _memory(profile: Profile) -> list[Block]:
    memory = profile.memory
    kinds = ("parameters", "gradients", "optimizer_state", "activations", "temporaries")
    rows: list[list[Cell | str]] = [
        [kind.replace("_", " "), text.memory(size), _share(size, memory.peak)]
        for kind in kinds
        if (size := getattr(memory, kind))
    ]
    rows += [
        ["all tensors", text.memory(memory.peak), ""],
        ["the process (resident)", text.memory(memory.process_bytes), ""],
    ]
    return [charts.memory_chart(memory), Table(["At the peak", "Size", "Share"], "lrr", rows)]


def _roofline(profile: Profile) -> list[Block]:
    def row(name: str, limit: Limit) -> list[str]:
        shares = (limit.share, limit.compute_share, limit.memory_share)
        return [name, limit.bound, *(f"{share:.0%}" for share in shares)]

    peaks = profile.roofline.peaks
    heaviest = sorted(profile.layers, key=lambda layer: -layer.own_seconds)[:_TERMINAL_ROWS]
    rows = [row("the whole step", profile.roofline.step)]
    rows += [row(text.layer_name(layer.path), layer.limit) for layer in heaviest if layer.limit]
    headers = ["Work", "Bound by", "Of that limit", "Of peak FLOP/s", "Of bandwidth"]
    machine = (
        f"This machine: {text.count(peaks.flops_per_second)}FLOP/s, "
        f"{text.count(peaks.bytes_per_second)}B/s, and {text.duration(peaks.call_seconds)} "
        "to call a small layer."
    )
    return [Table(headers, "llrrr", rows), machine]
