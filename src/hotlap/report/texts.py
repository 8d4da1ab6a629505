"""The generated texts that a recipe changed."""

from collections.abc import Sequence

from hotlap.report.document import Block, Facts, Section
from hotlap.results.schema import Variant


def changed_text_sections(rows: Sequence[Variant]) -> list[Section]:
    blocks: list[Block] = []
    for row in rows:
        if row.changed_texts:
            blocks.append(f"With {row.name} ({row.verdict}):")
        for each in row.changed_texts:
            texts = ("Prompt", each.prompt), ("Baseline", each.baseline), ("Now", each.variant)
            blocks.append(Facts([(name, " ".join(text.split())) for name, text in texts if text]))
    return [Section("Texts that changed", blocks)] if blocks else []
