"""The table of `hotlap knobs`."""

from collections.abc import Sequence

from hotlap.report.document import Cell, Table
from hotlap.results.knobs import KnobListing


def knobs_table(knobs: Sequence[KnobListing]) -> Table:
    rows: list[list[Cell | str]] = []
    for knob in knobs:
        reasons = list(dict.fromkeys(knob.unavailable.values()))
        here = Cell("; ".join(["yes", *reasons]), "good")
        if not knob.available:
            here = Cell(f"unavailable: {'; '.join(reasons)}", "dim")
        traits = [knob.risk, *(f"{mode} only" for mode in knob.modes if len(knob.modes) == 1)]
        about = f"{knob.summary} ({', '.join(traits)})"
        rows.append([knob.name, ", ".join(knob.values), about, here])
    return Table(["Knob", "Values", "What it does", "Here"], "llll", rows)
