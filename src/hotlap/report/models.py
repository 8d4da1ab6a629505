"""The report of `export`, and the parts of other reports that are about model files and engines."""

from collections.abc import Sequence
from typing import Literal

from hotlap.errors import first_few
from hotlap.recipe import label
from hotlap.report import text
from hotlap.report.document import Block, Cell, Document, Facts, Section, Table
from hotlap.report.framing import framed
from hotlap.report.layer_tables import share_cell
from hotlap.results.models import Footprint, Node, SavedModel
from hotlap.results.schema import Export

_TERMINAL_NODES = 12


def export_document(record: Export) -> Document:
    facts = [("recipe", label(record.recipe))] if record.recipe else []
    facts += record.effects.items()
    if record.score:
        facts.append((f"{record.score.name} in PyTorch", text.score(record.score)))
    blocks = [*model_blocks(record.models), *([Facts(facts)] if facts else [])]
    figures = [
        (model.artifact.file, text.memory(model.footprint.file_bytes))
        for model in record.models
        if model.artifact and model.footprint
    ]
    return framed(record, _export_answer(record), [Section("Files", blocks)], figures)


def _export_answer(record: Export) -> str:
    saved = [model.artifact.file for model in record.models if model.artifact]
    parts = [f"Saved {', '.join(saved)}." if saved else "Nothing was saved."]
    if missing := [model.name for model in record.models if not model.artifact]:
        parts.append(f"Not saved: {', '.join(missing)}.")
    if errors := [error for model in record.models for error in model.errors.values()]:
        parts.append(f"Loaded again, the outputs are within {max(errors):.1e} of PyTorch's.")
    scores = [(model.name, model.score) for model in record.models if model.score]
    if scores and (ours := record.score):
        each = ", ".join(f"{name} {text.metric(s.name, s.value)}" for name, s in scores)
        parts.append(f"Held-out {ours.name}: PyTorch {text.metric(ours.name, ours.value)}, {each}.")
    return text.sentences(*parts)


def model_blocks(models: Sequence[SavedModel]) -> list[Block]:
    rows: list[list[Cell | str]] = [
        [
            model.name,
            model.artifact.file if model.artifact else Cell("not saved", "bad"),
            *footprint_cells(model.footprint),
            ", ".join(map(str, model.errors)),
            f"{max(model.errors.values()):.1e}" if model.errors else "",
            text.score(model.score),
        ]
        for model in models
    ]
    metric = next((model.score.name for model in models if model.score), "metric").capitalize()
    headers = ["Model", "File", "Size", "Integer kernels", "Batch sizes", "Output error", metric]
    reasons = [(model.name, about) for model in models if (about := _about(model))]
    table = Table(headers, "llrrrrr", rows).without_empty_columns()
    return [table, Facts(reasons)] if reasons else [table]


def _about(model: SavedModel) -> str:
    parts = [model.reason]
    if (artifact := model.artifact) and artifact.coverage:
        parts.append(f"It was {artifact.coverage}.")
    if artifact and artifact.bounds:
        parts.append(f"hotlap.load runs it only where {first_few(artifact.bounds)}.")
    return " ".join(filter(None, parts))


def footprint_cells(footprint: Footprint | None) -> list[str]:
    """The file's size, and its share of integer kernels."""
    if footprint is None:
        return ["", ""]
    share = f"{footprint.integer_kernels} of {footprint.kernels}"
    return [text.memory(footprint.file_bytes), share if footprint.integer_kernels else ""]


def node_sections(nodes: Sequence[Node]) -> list[Section]:
    total = sum(node.seconds for node in nodes)

    def section(most: int | None, only: Literal["terminal", "html"]) -> Section:
        rows: list[list[Cell | str]] = [
            [
                ", ".join(map(text.layer_name, node.layers)) or Cell("(the engine's own)", "dim"),
                node.type,
                text.duration(node.seconds),
                share_cell(node.seconds, total),
                Cell(node.name if only == "html" else "", "dim"),
            ]
            for node in sorted(nodes, key=lambda node: -node.seconds)[:most]
        ]
        table = Table(["Layers", "Kernel", "Time", "Share", "Node"], "llrrl", rows)
        count = text.plural(len(nodes), "node")
        about = f"The engine's profiler gives {text.duration(total)} a step, in {count}."
        if any(node.launch_only for node in nodes):
            about += " These are the times to launch them: it can't see how long the GPU works."
        return Section("Inside the engine", [table.without_empty_columns(), about], only)

    return [section(_TERMINAL_NODES, "terminal"), section(None, "html")] if total else []
