"""The report of `train`."""

from hotlap.recipe import label
from hotlap.report import charts, text
from hotlap.report.document import Block, Document, Facts, Section, Table
from hotlap.report.framing import framed
from hotlap.report.models import model_blocks
from hotlap.report.operators import operator_sections
from hotlap.report.ranks import ranks_sections
from hotlap.results.schema import Training
from hotlap.results.training import Epoch, Score

_PHASE_BARS = 5


def training_document(record: Training) -> Document:
    name = record.score.name if record.score else record.initial.name if record.initial else None
    rows = (
        [["before", *[""] * 3, text.metric(name, record.initial.value), *[""] * 5]]
        if record.initial
        else []
    )
    for number, epoch in enumerate(record.epochs, 1):
        rows.append(
            [
                str(number),
                text.duration(epoch.seconds),
                text.significant(epoch.samples_per_second),
                f"{epoch.loss:.4f}",
                text.metric(name, epoch.metric),
                *text.main_phases(epoch.phases),
                text.memory(epoch.peak_bytes),
            ]
        )
    headers = ["Epoch", "Time", "Samples/s", "Loss", (name or "metric").capitalize()]
    headers += ["Data", "Forward", "Backward", "Optimizer", "Peak memory"]
    settings = [
        ("optimizer", f"{record.optimizer}, {record.plan.schedule} schedule"),
        ("recipe", label(record.recipe)),
        *record.effects.items(),
    ]
    phases = [(f"epoch {n}", each.phases) for n, each in enumerate(record.epochs, 1) if each.phases]
    if len(phases) > _PHASE_BARS:
        phases = [*phases[: _PHASE_BARS - 1], phases[-1]]
    blocks: list[Block] = [
        Table(headers, "r" * 10, rows).without_empty_columns(),
        "An epoch's time leaves out scoring and saving. Phases are per step.",
        *([charts.phase_chart(phases)] if phases else []),
        Facts(settings),
    ]
    sections = [
        Section("Learning", _curves(record, name or "metric")),
        Section("Epochs", blocks),
        *ranks_sections(record.ranks),
    ]
    if record.models:
        sections.append(
            Section("The saved files, run in ONNX Runtime", model_blocks(record.models))
        )
    sections += operator_sections(record.operators)
    return framed(record, _answer(record), sections, _figures(record))


def _curves(record: Training, metric: str) -> list[Block]:
    scores = charts.metric_curve(record.epochs)
    blocks: list[Block] = []
    if scores:
        start = [(0.0, record.initial.value)] if record.initial else []
        curve = {metric: [*start, *scores]}
        blocks.append(charts.curve_chart(curve, metric, record.plan.target_accuracy))
    if len(record.epochs) > 1:
        losses = {"training loss": charts.loss_curve(record.epochs)}
        blocks.append(charts.curve_chart(losses, "training loss"))
    return blocks


def _figures(record: Training) -> list[tuple[str, str]]:
    epochs, score = record.epochs, record.score
    if not epochs:
        return []
    seconds = sum(epoch.seconds for epoch in epochs)
    return [
        *([(f"Held-out {score.name}", text.score(score))] if score else []),
        ("Training time", text.duration(seconds)),
        ("Samples a second", text.significant(sum(epoch.samples for epoch in epochs) / seconds)),
        ("Peak memory", text.memory(max(epoch.peak_bytes for epoch in epochs))),
    ]


def epoch_line(epoch: Epoch, score: Score | None) -> str:
    parts = [
        text.duration(epoch.seconds),
        f"{text.significant(epoch.samples_per_second)} samples/s",
        f"loss {epoch.loss:.4f}",
        *([f"{score.name} {text.metric(score.name, score.value)}"] if score else []),
    ]
    return ", ".join(parts)


def _answer(record: Training) -> str:
    if not record.epochs:
        return "No epoch has finished."
    if record.plan.dry_run:
        steps = text.plural(record.epochs[0].steps, "step")
        return f"Dry run: {steps} worked, and no checkpoint was saved."
    seconds = text.duration(sum(epoch.seconds for epoch in record.epochs))
    answer = f"Trained {text.plural(len(record.epochs), 'epoch')} in {seconds}"
    if score := record.score:
        answer += (
            f", to a held-out {score.name} of {text.score(score)} on {score.samples:,} samples"
        )
    if (target := record.plan.target_accuracy) is not None:
        took = record.seconds_to_target
        answer += f". The target of {target:.2%} " + (
            "was not reached" if took is None else f"took {took:.1f} s of training"
        )
    scored = [(model.name, model.score) for model in record.models if model.score]
    if files := [f"{name} {text.metric(score.name, score.value)}" for name, score in scored]:
        answer += f". From the saved files: {', '.join(files)}"
    bound = text.largest_phase_sentence("A step", record.epochs[-1].phases)
    return text.sentences(f"{answer}.", bound)
