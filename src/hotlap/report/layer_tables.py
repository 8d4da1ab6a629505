"""A profile's layers as tables: the tree, by type, and call by call."""

from collections import defaultdict
from collections.abc import Sequence

from hotlap.report import text
from hotlap.report.document import Cell, Table
from hotlap.results.profile import CallRow, Layer
from hotlap.results.schema import Profile

_BRIEF_LAYERS = 30


def share_cell(part: float, whole: float) -> Cell:
    share = part / whole if whole else 0.0
    return Cell(f"{share:.1%}", bar=share)


def hot_paths(profile: Profile) -> frozenset[str]:
    return frozenset(call.path for call in profile.calls if call.hot)


def layer_tree(profile: Profile, brief: bool) -> Table:
    layers, hot = profile.layers, hot_paths(profile)
    depth: dict[str | None, int] = {None: -1}
    for layer in layers:
        depth[layer.path] = depth[layer.parent] + 1
    if brief:
        # A parent takes at least as long as its children, so this keeps whole branches.
        paths = {
            each.path
            for each in sorted(layers, key=lambda row: row.seconds, reverse=True)[:_BRIEF_LAYERS]
        }
        layers = [layer for layer in layers if layer.path in paths]

    def timed(seconds: float, spread: float) -> str:
        return _time(seconds) + (f" ±{spread / seconds:.0%}" if seconds and not brief else "")

    def row(layer: Layer) -> list[Cell | str]:
        name = text.layer_name(layer.path)
        cells: list[Cell | str] = [
            Cell(name, "bad") if layer.path in hot else name,
            Cell(layer.type + (f" ({layer.block})" if layer.block else ""), "dim"),
            timed(layer.forward_seconds, layer.forward_spread),
            timed(layer.backward_seconds, layer.backward_spread),
            "" if brief else _time(layer.own_seconds),
            share_cell(layer.seconds, profile.attributed_seconds),
            _hot_cell(layer.path in hot),
            text.count(layer.forward_flops + layer.backward_flops),
        ]
        return [*cells, *([""] * 4 if brief else _details(layer))]

    whole = len(layers) == len(profile.layers)
    title = "Layer" if whole else f"Layer ({len(layers)} of {len(profile.layers):,})"
    headers = [title, "Type", "Forward", "Backward", "Own", "Share", "", "FLOPs"]
    headers += ["Calls", "Parameters", "Saved", "Output"]
    depths = [depth[layer.path] for layer in layers]
    return Table(headers, "llrrrrlrrrrl", list(map(row, layers)), depths).without_empty_columns()


def types_by_time(profile: Profile) -> list[tuple[str, float, list[Layer]]]:
    """Each type, its layers' own seconds, and those layers; the slowest first."""
    groups: defaultdict[str, list[Layer]] = defaultdict(list)
    for layer in profile.layers:
        groups[layer.type].append(layer)
    found = [(name, sum(each.own_seconds for each in some), some) for name, some in groups.items()]
    return sorted(found, key=lambda group: -group[1])


def type_table(profile: Profile, most: int | None) -> Table:
    rows: list[list[Cell | str]] = [
        [
            name,
            f"{sum(layer.calls for layer in layers):,g}",
            _time(sum(layer.own_forward_seconds for layer in layers)),
            _time(sum(layer.own_backward_seconds for layer in layers)),
            share_cell(seconds, profile.attributed_seconds),
            text.count(sum(layer.own_flops for layer in layers)),
        ]
        for name, seconds, layers in types_by_time(profile)[:most]
    ]
    headers = ["Type", "Calls", "Own forward", "Own backward", "Share", "FLOPs"]
    return Table(headers, "lrrrrr", rows).without_empty_columns()


def call_table(profile: Profile, numbered: Sequence[tuple[int, CallRow]]) -> Table:
    rows: list[list[Cell | str]] = [
        [
            str(number),
            Cell(text.layer_name(call.path), "bad") if call.hot else text.layer_name(call.path),
            call.type,
            _time(call.forward_seconds),
            _time(call.backward_seconds),
            share_cell(call.seconds, profile.attributed_seconds),
            _hot_cell(call.hot),
        ]
        for number, call in numbered
    ]
    headers = ["Call", "Layer", "Type", "Forward", "Backward", "Share", ""]
    return Table(headers, "rllrrrl", rows).without_empty_columns()


def _details(layer: Layer) -> list[Cell | str]:
    shapes = [" ".join(map(text.shape, s)) for s in (layer.input_shapes, layer.output_shapes)]
    return [
        f"{layer.calls:,g}",
        f"{layer.parameters:,}" if layer.parameters else "",
        text.memory(layer.saved_bytes or None),
        Cell(shapes[1], full=" → ".join(shapes)) if any(shapes) else "",
    ]


def _hot_cell(hot: bool) -> Cell | str:
    return Cell("hot", "bad") if hot else ""


def _time(seconds: float) -> str:
    return text.duration(seconds) if seconds else ""
