"""A profile's layers as tables: the tree, by type, and call by call."""

from collections import defaultdict
from collections.abc import Sequence

from hotlap.report import text
from hotlap.report.document import Cell, Table
from hotlap.report.repeats import folded, hot_spots
from hotlap.results.profile import CallRow, Layer
from hotlap.results.schema import Profile

_BRIEF_LAYERS = 30


def share_cell(part: float, whole: float) -> Cell:
    share = part / whole if whole else 0.0
    return Cell(f"{share:.1%}", bar=share)


def hot_paths(profile: Profile) -> frozenset[str]:
    """Each as it is, and as it is named where blocks are folded."""
    spots = hot_spots(profile.calls, profile.layers)
    return frozenset(path for spot in spots for path in (spot.name, *(c.path for c in spot.calls)))


def layer_tree(profile: Profile, brief: bool) -> Table:
    layers = every = folded(profile.layers) if brief else profile.layers
    hot = hot_paths(profile)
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
        # The page's tree has many columns, which whole paths would push out of sight.
        short = name if brief else text.short_layer_name(layer.path, layer.parent)
        cells: list[Cell | str] = [
            Cell(short, "bad" if layer.path in hot else "", full=name),
            Cell(layer.type + (f" ({layer.block})" if layer.block else ""), "dim"),
            timed(layer.forward_seconds, layer.forward_spread),
            timed(layer.backward_seconds, layer.backward_spread),
            "" if brief else _time(layer.own_seconds),
            share_cell(layer.seconds, profile.attributed_seconds),
            _hot_cell(layer.path in hot),
            text.count(layer.forward_flops + layer.backward_flops),
        ]
        return [*cells, *([""] * 4 if brief else _details(layer))]

    whole = len(layers) == len(every)
    title = "Layer" if whole else f"Layer ({len(layers)} of {len(every):,})"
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


def call_table(profile: Profile) -> Table:
    hot = hot_paths(profile)
    rows = [
        [str(number), *_call_cells(call.path, [call], profile, hot), _hot_cell(call.path in hot)]
        for number, call in enumerate(profile.calls, 1)
    ]
    headers = ["Call", "Layer", "Type", "Forward", "Backward", "Share", ""]
    return Table(headers, "rllrrrl", rows).without_empty_columns()


def hot_table(profile: Profile) -> Table | str:
    hot = hot_paths(profile)
    rows: list[list[Cell | str]] = [
        [
            str(spot.indices[0] + 1),
            *_call_cells(spot.name, spot.calls, profile, hot),
            f"{len(spot.calls):,}",
        ]
        for spot in hot_spots(profile.calls, profile.layers)
    ]
    headers = ["First call", "Layer", "Type", "Forward", "Backward", "Share", "Calls"]
    table = Table(headers, "rllrrrr", rows).without_empty_columns()
    return table if rows else "No single call stands out."


def _call_cells(
    path: str, calls: Sequence[CallRow], profile: Profile, hot: frozenset[str]
) -> list[Cell | str]:
    return [
        Cell(text.layer_name(path), "bad" if path in hot else ""),
        calls[0].type,
        _time(sum(call.forward_seconds for call in calls)),
        _time(sum(call.backward_seconds for call in calls)),
        share_cell(sum(call.seconds for call in calls), profile.attributed_seconds),
    ]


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
