"""A study from its first step to its last, saved as it goes."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from hotlap.basics.pacing import Pacer
from hotlap.errors import HotlapError, Unavailable, one_line
from hotlap.report import outputs
from hotlap.report.progress import Progress
from hotlap.report.study import TABLES, write_study
from hotlap.results import folder as folders
from hotlap.results.schema import Training
from hotlap.results.study import Study, StudyStep
from hotlap.studies.resuming import result_in, take_over
from hotlap.studies.steps import run_step, why_unavailable
from hotlap.training.state import CHECKPOINT, WEIGHTS


def run_study(study: Study, folder: Path, say: Progress, began: float) -> None:
    """Run the steps that `folder` doesn't hold yet, and fill in `study`."""

    def save() -> None:
        study.elapsed_seconds = earlier_seconds + time.monotonic() - began
        write_study(folder, study)

    # Each save redraws every step. Resuming needs only the first: then the steps' folders decide.
    saves = Pacer()
    with folders.claimed(folder, [*outputs.DOCUMENT_NAMES, TABLES], resuming=True, kind=study.kind):
        take_over(study, folder)
        earlier_seconds = study.elapsed_seconds
        for step in study.steps:
            # Before the first save, which forgets the settings that these were run with.
            if step.status != "complete" and not _can_go_on(step, folder):
                shutil.rmtree(folder / step.folder, ignore_errors=True)
                step.status, step.result = "waiting", None
        try:
            for number, step in enumerate(study.steps, 1):
                title = f"Step {number} of {len(study.steps)}, {step.name}"
                if step.status == "complete":
                    say.line(f"{title}: already done")
                    continue
                say.line(title)
                step.status = "running"
                saves.maybe(save)
                _attempt(step, study, folder, say)
                if step.reason:
                    say.line(f"{title}: {step.status}: {step.reason}")
        except KeyboardInterrupt:
            study.status = "interrupted"
            for step in study.steps:
                step.status = "interrupted" if step.status == "running" else step.status
            with suppress(OSError):  # the interruption is what to report
                save()
            raise
        failed = any(step.status == "failed" for step in study.steps)
        study.status = "failed" if failed else "complete"
        save()


def _can_go_on(step: StudyStep, folder: Path) -> bool:
    """Only training has checkpoints. Half a comparison is measured again."""
    return isinstance(step.result, Training) and (folder / step.folder / CHECKPOINT).exists()


def _attempt(step: StudyStep, study: Study, folder: Path, say: Progress) -> None:
    home = (folder / step.folder).absolute()
    try:
        if reason := why_unavailable(step):
            raise Unavailable(reason)
        run_step(step, home, _trained_weights(step, study, folder), say)
        folders.read_record(home)  # a result that can't be read again is a failure
        step.status = "complete"
    except Exception as error:
        step.status = "unavailable" if isinstance(error, Unavailable) else "failed"
        step.reason = str(error) if isinstance(error, HotlapError) else one_line(error)
    finally:
        step.result = result_in(home)


def _trained_weights(step: StudyStep, study: Study, folder: Path) -> Path | None:
    source = study.source_of_weights(step)
    if source is None:
        return None
    if source.status != "complete":
        raise Unavailable(f"it needs the weights of {source.name!r}, which did not finish")
    return (folder / source.folder / WEIGHTS).absolute()
