"""The report of `profile`."""

import textwrap
from collections import defaultdict

from hotlap.recipe import label
from hotlap.report import charts, layer_tables, text, waste
from hotlap.report.charts.limits import on_roofline
from hotlap.report.document import Block, Cell, Document, Facts, Section, Table
from hotlap.report.framing import findings_section, framed
from hotlap.report.generation import generation_figures, generation_sections
from hotlap.report.layer_tables import hot_paths, share_cell
from hotlap.report.models import node_sections
from hotlap.report.operators import operator_sections
from hotlap.report.ranks import ranks_sections
from hotlap.report.repeats import folded
from hotlap.results.profile import PHASES, Limit
from hotlap.results.schema import Profile

_BRIEF_ROWS, _LINE_WIDTH = 8, 48
_BOUNDS = {"compute": "arithmetic", "memory": "memory traffic", "overhead": "the cost of calls"}
# Below this share of its nearest limit, a step can't be said to be bound by it.
_BINDING = 0.5


def profile_document(profile: Profile) -> Document:
    findings = profile.findings
    sections = [
        *waste.waste_of_steps(findings, _in_steps(profile)),
        *([findings_section(findings, only="html")] if findings else []),
        *generation_sections(profile),
        Section("Phases", _phases(profile)),
        *_line_sections(profile),
        *ranks_sections(profile.ranks),
        *node_sections(profile.nodes),
        *_layer_sections(profile),
        *operator_sections(profile.operators, profile.layers),
        Section("Memory", _memory(profile)),
        Section("Roofline", _roofline(profile)),
        *([findings_section(findings, only="terminal")] if findings else []),
    ]
    totals = profile.totals
    figures = [
        ("Step", text.duration(profile.step.seconds)),
        ("Samples a second", text.significant(profile.step.samples / profile.step.seconds)),
        ("Real tokens a second", _tokens_a_second(profile)),
        *generation_figures(profile),
        ("FLOPs a step", text.count(totals.forward_flops + totals.backward_flops)),
        ("Tensors at the peak", text.memory(totals.peak_bytes or None)),
        ("Parameters", text.count(totals.parameters)),
    ]
    answer, cause = _advice(profile)
    return framed(profile, answer, sections, figures, text.sentences(cause, _bound(profile)))


def _in_steps(profile: Profile) -> float:
    return profile.step.seconds / (profile.step.seconds + profile.validation_seconds)


def _tokens_a_second(profile: Profile) -> str:
    step = profile.step
    return text.significant(step.tokens / step.seconds) if step.tokens else ""


def _bound(profile: Profile) -> str:
    step, limit = profile.step, profile.roofline.step
    phase, share = text.largest_phase(profile.phases)
    tokens = f" and {rate} real tokens" if (rate := _tokens_a_second(profile)) else ""
    if profile.generation:
        tokens = f" and {text.significant(profile.generation.tokens_per_second)} new tokens"
    takes = (
        f"A step takes {text.duration(step.seconds)} "
        f"({text.significant(step.samples / step.seconds)} samples{tokens} a second), "
        f"{share:.0%} of it in {phase}"
    )
    if phase not in ("forward", "backward"):
        return f"{takes}, which bounds the job."
    takes += _heaviest_type(profile)
    if profile.nodes or not limit.share:  # the roofline doesn't see into an engine
        return f"{takes}."
    bound = _BOUNDS[limit.bound]
    if limit.share >= _BINDING:
        return f"{takes}. It is bound by {bound}."
    return f"{takes}. It runs at {limit.share:.0%} of the speed that {bound} would allow."


def _heaviest_type(profile: Profile) -> str:
    kernels: defaultdict[str, float] = defaultdict(float)
    for node in profile.nodes:
        kernels[node.type] += node.seconds
    if total := sum(kernels.values()):
        name = max(kernels, key=kernels.__getitem__)
        whose = "launch time" if profile.nodes[0].launch_only else "time"
        return f"; {name} nodes take {kernels[name] / total:.0%} of the engine's {whose}"
    for name, seconds, layers in layer_tables.types_by_time(profile)[:1]:
        if any(layer.parent is not None for layer in layers):  # else it is the model as one block
            return f"; {name} layers take {seconds / profile.attributed_seconds:.0%}"
    return ""


def _advice(profile: Profile) -> tuple[str, str]:
    """The answer, and its cause where that is not a part of it."""
    top = next((finding for finding in profile.findings if finding.max_gain), None)
    if top is None:
        return "No single waste stands out; hotlap tune tries the speed-ups and checks each.", ""
    share = text.saving(waste.share_of_job(top, _in_steps(profile)).saved, at_most=not top.gain)
    untried = "The saving is a prediction."
    if top.recipe:
        answer = f"Try {text.spaced(top.recipe)}, which could save {share} of the job's time."
        return answer, f"{top.message} {untried} hotlap tune measures it, and checks the results."
    first, *advice = waste.sentences_of(top)
    found = "; ".join([first, *(each[0].lower() + each[1:] for each in advice)])
    found = found.removesuffix(", and profile again")
    return f"{found} (that could save {share} of the job's time).", untried


def _phases(profile: Profile) -> list[Block]:
    phases = profile.phases
    rows: list[list[Cell | str]] = [
        [phase, text.duration(seconds), share_cell(seconds, phases.total)]
        for phase in PHASES
        if (seconds := getattr(phases, phase))
    ]
    rows.append(["step", text.duration(phases.total), ""])
    blocks: list[Block] = [
        charts.phase_chart([("step", phases)]),
        Table(["Phase", "Time", "Share"], "lrr", rows),
    ]
    if seconds := profile.validation_seconds:
        blocks.append(
            f"The script's validation takes another {text.duration(seconds)} for each step, "
            f"{seconds / (seconds + phases.total):.0%} of both together."
        )
    if profile.recipe:
        blocks.append(Facts([("recipe", label(profile.recipe)), *profile.effects.items()]))
    return blocks


def _line_sections(profile: Profile) -> list[Section]:
    rows: list[list[Cell | str]] = [
        [
            f"{each.file}:{each.line}",
            textwrap.shorten(each.text, _LINE_WIDTH, placeholder="…"),
            each.kind,
            text.duration(each.seconds),
            share_cell(each.share, 1.0),
        ]
        for each in profile.lines
    ]
    table = Table(["Line", "Code", "Kind", "Time a step", "Share"], "lllrr", rows)
    return [Section("The script's lines, outside the model", [table])] if rows else []


def _layer_sections(profile: Profile) -> list[Section]:
    if not profile.layers:
        return []
    accounting = _accounting(profile)
    tree: list[Block] = [
        charts.flame_chart(profile.layers, hot_paths(profile)),
        layer_tables.layer_tree(profile, brief=False),
        "Times include a layer's children; Own is without them. ± is the spread over steps. "
        + accounting,
    ]
    hot_calls = layer_tables.hot_table(profile)
    order: list[Block] = [charts.call_order_chart(profile.calls, profile.layers), hot_calls]
    return [
        Section("Layers", [layer_tables.layer_tree(profile, brief=True), accounting], "terminal"),
        Section("By type", [layer_tables.type_table(profile, _BRIEF_ROWS)], "terminal"),
        Section("Hot calls", [hot_calls], "terminal"),
        Section("Hot calls", order, "html"),
        Section("Layers", tree, "html"),
        Section("By type", [layer_tables.type_table(profile, None)], "html"),
        Section("All calls", [layer_tables.call_table(profile)], "html"),
    ]


def _accounting(profile: Profile) -> str:
    left = profile.totals.unattributed_seconds / profile.step.seconds
    note = (
        f"Means of {text.plural(profile.step.count, 'step')}. Timing layers changed the step by "
        f"{profile.overhead:+.1%}; their own times and the other phases add up to "
        f"{1 - left:.1%} of an untimed step."
    )
    if profile.without_formula:
        note += f" FLOPs leave out {', '.join(profile.without_formula)}."
    return note


def _memory(profile: Profile) -> list[Block]:
    memory = profile.memory
    kinds = ("parameters", "gradients", "optimizer_state", "activations", "temporaries")
    rows: list[list[Cell | str]] = [
        [kind.replace("_", " "), text.memory(size), share_cell(size, memory.peak)]
        for kind in kinds
        if (size := getattr(memory, kind))
    ]
    rows += [
        ["all tensors", text.memory(memory.peak), ""],
        ["the process (resident)", text.memory(memory.process_bytes), ""],
    ]
    table = Table(["At the peak", "Size", "Share"], "lrr", rows)
    return [charts.memory_chart(memory), table] if memory.timeline else [table]


def _roofline(profile: Profile) -> list[Block]:
    def row(name: str, limit: Limit) -> list[str]:
        shares = (limit.share, limit.compute_share, limit.memory_share)
        return [name, limit.bound, *(f"{share:.0%}" for share in shares)]

    roofline, peaks = profile.roofline, profile.roofline.peaks
    heaviest = sorted(folded(profile.layers), key=lambda layer: -layer.own_seconds)[:_BRIEF_ROWS]
    rows = [row("the whole step", roofline.step)]
    rows += [row(text.layer_name(layer.path), layer.limit) for layer in heaviest if layer.limit]
    headers = ["Work", "Bound by", "Of that limit", "Of peak FLOP/s", "Of bandwidth"]
    machine = (
        f"This machine: {text.count(peaks.flops_per_second)}FLOP/s, "
        f"{text.count(peaks.bytes_per_second)}B/s, and {text.duration(peaks.call_seconds)} "
        "to call a small layer."
    )
    if roofline.step.share > 1:
        machine += (
            " A share passes 100% when the work stays in a cache, or when the machine was busy "
            "while these limits were measured."
        )
    blocks: list[Block] = [Table(headers, "llrrr", rows), machine]
    if on_roofline(roofline.step):
        blocks.insert(0, charts.roofline_chart(roofline, profile.layers, hot_paths(profile)))
    return blocks
