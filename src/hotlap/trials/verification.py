"""In a trial's worker: recording what the baseline computes, and holding a variant to it."""

import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from hotlap.errors import Rejected
from hotlap.machine import devices
from hotlap.pytorch.closeness import LOOSE_OUTPUT_BOUND
from hotlap.pytorch.tensors import snapshot, tensors_in
from hotlap.results.models import Artifact
from hotlap.results.schema import ChangedText
from hotlap.runners.artifact import model_calls, save_artifact
from hotlap.runners.evaluation import Evaluation, evaluate
from hotlap.runners.hf.saving import (
    forward_probe,
    generation_probe,
    returns_cache,
    save_whole,
    with_weights,
)
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner
from hotlap.runners.stepper import OutOfSteps
from hotlap.scripts import scoring
from hotlap.scripts.landmarks import Landmarks, landmarks_of
from hotlap.scripts.replay import replaying
from hotlap.scripts.script_runner import ScriptRunner
from hotlap.trials import checks, texts
from hotlap.trials.reference import CHECKED_BATCHES, OnStep, Reference, record, record_script
from hotlap.trials.samples import check_samples
from hotlap.trials.trial import Trial

Check = Literal["exact", "approximate", "changed"]
# For recording generations after the first few.
_MORE_TEXTS_SECONDS = 2.0


def record_reference(trial: Trial, short_run: bool, float64: bool) -> Reference:
    runner, folder = trial.runner, trial.scratch / "reference"
    generations: list[texts.RecordedGeneration] = []
    with texts.recording(runner, generations) if runner.mode == "infer" else nullcontext():
        if isinstance(runner, ScriptRunner):
            reference = record_script(runner, folder, short_run, float64, trial.advance)
        else:
            reference = record(runner, folder, short_run, float64, trial.note_step)
        deadline = time.monotonic() + _MORE_TEXTS_SECONDS * (2 if short_run else 1)
        with runner.unbroken(), suppress(OutOfSteps):
            while 0 < len(generations) < texts.MOST_GENERATIONS and time.monotonic() < deadline:
                runner.advance(1)
    if generations:
        reference.keep_generations(generations)
    return replace(reference, generates=bool(generations))


def check(
    trial: Trial, reference: Reference, kind: Check, tolerance: float, has_metric: bool
) -> str:
    on_step: OnStep = trial.note_step
    if isinstance(trial.runner, ScriptRunner):
        # Its own steps find all its models, and show early if it is too slow to be timed.
        spare = 0 if trial.runner.settings.context.matching_draws or reference.generates else 2
        while len(trial.first_steps) < max(trial.slow_calls + spare, reference.script_steps):
            trial.advance()
        trial.runner.settings.read_back()  # the replay may convert what the script's calls don't
        trial.runner.settings.context.ends_preparing = True
        checked, on_step = replaying(trial.runner, [], trial.scratch), lambda *_: None
    else:
        checked = trial.runner
    for name, cut in trial.runner.settings.cut_links.items():
        raise Rejected(f"{name} {cut}")
    reference.restore(checked)
    trial.latest, recipe = None, trial.runner.settings.context.recipe
    with trial.runner.settings.checking():
        text_summary = _check_texts(trial, reference, kind, tolerance)
        if kind == "changed":
            summary = checks.check_changed(checked, reference, on_step)
        elif text_summary and not reference.step(0).seen.outputs:
            summary = ""
        elif kind == "exact":
            summary = checks.check_exact(checked, reference, on_step, recipe)
        else:
            summary = checks.check_approximate(checked, reference, on_step, tolerance, has_metric)
    if checked is not trial.runner:
        reference.restore(checked)
    trial.runner.settings.read_back()  # a fall-back to eager would pass any check
    own_checks = [knob.check() for knob in trial.runner.settings.knobs]
    stream = check_samples(trial.runner, trial.scratch)
    return "; ".join(filter(None, [text_summary, summary, *own_checks, stream]))


def _check_texts(trial: Trial, reference: Reference, kind: Check, tolerance: float) -> str:
    if not reference.generates or kind == "changed":
        return ""
    text_check, recorded = texts.TextCheck(trial.runner), reference.generations()
    trial.changed_texts = text_check.changed
    if kind == "exact":
        return text_check.exact(recorded)
    return text_check.approximate(recorded, tolerance)


def changed_texts(trial: Trial) -> list[ChangedText]:
    return trial.changed_texts


def score(
    trial: Trial, reference: Reference, most_batches: int | None, seconds: float
) -> Evaluation | None:
    """The held-out metric of the weights that the workload came with."""
    if isinstance(trial.runner, ScriptRunner):
        return _score_script(trial, trial.runner, reference, most_batches is None, seconds)
    if trial.runner.mode == "train":
        reference.restore(trial.runner)
    fixed = any(knob.fixes_shapes for knob in trial.runner.settings.knobs)
    size = trial.first_steps[-1][1] if fixed else None
    try:
        return evaluate(trial.runner, most_batches=most_batches, seconds=seconds, piece_size=size)
    finally:
        devices.reset_peak_memory(trial.runner.device)


def _score_script(
    trial: Trial, script: ScriptRunner, reference: Reference, is_baseline: bool, seconds: float
) -> Evaluation | None:
    if script.mode == "train":  # whose loss is followed instead
        return None
    while script.finder.steps < reference.script_steps:
        script.advance(1)
    reference.restore(replaying(script, [], trial.scratch))
    try:
        if not is_baseline:
            with script.settings.checking():
                found = scoring.variant_score(script, reference.scored_calls())
            script.settings.read_back()
            return found
        deadline = time.monotonic() + seconds
        calls = scoring.record_calls(script, deadline)
        complete = time.monotonic() < deadline
        reference.keep_scored_calls(calls)
        return replace(scoring.baseline_score(calls), complete=complete) if calls else None
    finally:
        devices.reset_peak_memory(script.device)


def save(trial: Trial, reference: Reference, folder: Path, kind: Check) -> Artifact:
    """Write the model to `folder`, and check what the file gives when it is loaded again."""
    assert isinstance(trial.runner, Runner)
    reference.restore(trial.runner)
    if reference.generates:
        model, call = texts.first_generation(trial.runner, reference.generations())
        return save_whole(trial.runner, model, generation_probe(call), folder)
    trial.runner.advance(1)  # an engine is built for the first batch that it meets
    recorded = [reference.step(index) for index in range(CHECKED_BATCHES)]
    calls = model_calls(trial.runner, [step.batch for step in recorded])

    def verify(artifact: Artifact) -> None:
        predict = Predictor(artifact, folder, compiled=False)
        if reference.draws_random or kind == "changed":
            return
        for index, (call, step) in enumerate(zip(calls, recorded, strict=True)):
            with torch.no_grad():
                outputs = list(tensors_in(snapshot(predict(*call.args, **call.kwargs))))
            expected = step.seen.outputs[: len(outputs)]
            bound = checks.exact_bound(reference, expected)
            checks.require_outputs(
                outputs, expected, bound if kind == "exact" else LOOSE_OUTPUT_BOUND, index
            )

    model = trial.runner.model
    if returns_cache(model, calls[0]):
        return save_whole(trial.runner, model, forward_probe(calls[0]), folder)
    artifact = save_artifact(trial.runner, calls, folder, verify)
    return with_weights(artifact, model, calls[0], folder)


def guesses(trial: Trial) -> list[str]:
    return trial.runner.guesses.notes if isinstance(trial.runner, ScriptRunner) else []


def landmarks(trial: Trial) -> Landmarks | None:
    return landmarks_of(trial.runner) if isinstance(trial.runner, ScriptRunner) else None
