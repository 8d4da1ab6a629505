"""The part of a report about several processes."""

from hotlap.report import text
from hotlap.report.document import Cell, Section, Table
from hotlap.results.training import Ranks


def ranks_sections(ranks: Ranks | None) -> list[Section]:
    if ranks is None:
        return []
    rows: list[list[Cell | str]] = [
        [
            str(rank.rank),
            *text.main_phases(rank.phases),
            text.duration(rank.waiting_seconds),
            Cell("straggler" if rank.rank == ranks.straggler else "", "bad"),
        ]
        for rank in ranks.ranks
    ]
    headers = ["Rank", "Data", "Forward", "Backward", "Optimizer", "Of backward, waiting", ""]
    speed = text.significant(ranks.samples_per_second)
    summary = f"{len(rows)} ranks on {ranks.backend} do {speed} samples a second"
    if alone := ranks.alone_samples_per_second:
        summary += (
            f", and one alone with the same threads does {text.significant(alone)}: a scaling "
            f"efficiency of {ranks.scaling_efficiency:.0%}"
        )
    summary += f". Communication adds {text.duration(ranks.communication_seconds)} a step. "
    straggler = f"Rank {ranks.straggler} is the straggler: the others wait for it."
    summary += "No rank straggles." if ranks.straggler is None else straggler
    return [Section("Ranks", [Table(headers, "rrrrrrl", rows).without_empty_columns(), summary])]
