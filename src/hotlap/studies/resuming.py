"""Finding a study that was stopped, and deciding which of its steps still stand."""

import json
import os
from contextlib import suppress
from pathlib import Path

from hotlap.errors import BadInput
from hotlap.report.text import plural
from hotlap.results import folder as folders
from hotlap.results.marks import is_in_use
from hotlap.results.schema import AnyRecord
from hotlap.results.study import Study, StudyStep
from hotlap.targets.spec import HF
from hotlap.training.state import CHECKPOINT

_CHECKSUM = "_checksum"
_PATHS = ("target", "data", "weights")


def default_folder(study: Study) -> Path:
    """The latest unfinished run of this very study under `runs/`, or else a new folder."""
    fresh = folders.fresh_name(study.kind, study.name)
    for folder in sorted(fresh.parent.glob(f"{study.kind}-*"), reverse=True):
        with suppress(BadInput, OSError):
            before = folders.read_record(folder)
            stopped = before.status in ("running", "interrupted") and not is_in_use(folder)
            if stopped and isinstance(before, Study):
                _follow_moved_files(before, study, folder)
                if _plan(before) == _plan(study):
                    return folder
    return fresh


def take_over(study: Study, folder: Path) -> None:
    """Give `study` what is already done in `folder`, unless that was done with other settings."""
    earlier: dict[str, StudyStep] = {}
    study.folder = str(folder.resolve())
    if (folder / folders.RESULT).exists():
        before = folders.read_record(folder)
        assert isinstance(before, Study), "claiming the folder has checked this"
        if before.name != study.name:
            raise BadInput(f"{folder} holds the study {before.name}. Choose another --out.")
        _require_same_machine(before, study, folder)
        _follow_moved_files(before, study, folder)
        for step in before.steps:
            kept = step.status == "complete" and (folder / step.folder).exists()
            if kept and step.folder not in (each.folder for each in study.steps):
                raise BadInput(
                    f"step {step.name!r} has run, and is no longer in the file. Put it back, "
                    f"choose another --out, or remove {folder / step.folder}."
                )
        study.started, study.elapsed_seconds = before.started, before.elapsed_seconds
        earlier = {step.folder: step for step in before.steps}
    for step in study.steps:
        if (folder / step.folder).exists():
            _take_over_step(step, earlier.get(step.folder), study, folder / step.folder)


def result_in(folder: Path) -> AnyRecord | None:
    """A step's result, if it got as far as writing one."""
    with suppress(BadInput, OSError):
        if not isinstance(record := folders.read_record(folder), Study):
            return record
    return None


def _follow_moved_files(before: Study, study: Study, folder: Path) -> None:
    """Give `before` the new path of each file that has only moved.

    That is one with the same name and contents, or in the same place as seen from the folder.
    """
    settings = {step.folder: step.settings for step in study.steps}
    for step in before.steps:
        old, new = step.settings, settings.get(step.folder, {})
        for key in (key for key in _PATHS if key in old and key in new):
            was, now = (Path(each[key].removeprefix(HF)) for each in (old, new))
            if not (was.is_absolute() and now.is_absolute()):
                continue
            checksum = old.get(key + _CHECKSUM)
            is_same_file = checksum and checksum == new.get(key + _CHECKSUM)
            came_along = before.folder and (
                os.path.relpath(was, before.folder) == os.path.relpath(now, folder.resolve())
            )
            if came_along or (is_same_file and was.name == now.name):
                old[key] = new[key]


def _machine(study: Study) -> str:
    found = study.environment
    cores = plural(found.cores, "core")
    return f"{found.device_name} ({cores} of {found.cpu}, torch {found.packages['torch']})"


def _require_same_machine(before: Study, study: Study, folder: Path) -> None:
    if _machine(before) != _machine(study) and any(step.result for step in before.steps):
        raise BadInput(
            f"{folder} was measured on {_machine(before)}, and this is {_machine(study)}. "
            "Its tables would mix the two: choose another --out."
        )


def _take_over_step(step: StudyStep, before: StudyStep | None, study: Study, home: Path) -> None:
    remedy = f"Choose another --out, or remove {home} to run that step again."
    if before is None:
        raise BadInput(f"{home} is in the way of step {step.name!r}. {remedy}")
    if before.status in ("failed", "unavailable") and _changes(before, step):
        if not (home / CHECKPOINT).exists():
            return  # it was mended, and starts afresh
        remedy = f"It left a checkpoint in {home}: move or remove that folder to start afresh."
    if changes := _changes(before, step):
        raise BadInput(
            f"the file or the options have changed since step {step.name!r} ran: "
            f"{'; '.join(changes)}. {remedy}"
        )
    source = study.source_of_weights(step)
    if source and source.status != "complete":
        raise BadInput(
            f"step {step.name!r} used weights that {source.name!r} must train again. {remedy}"
        )
    # Its own folder decides: a kill can fall between its last write and the study's.
    if (home / folders.RESULT).exists():
        folders.read_record(home)  # refuses a damaged one, whose folder would be cleared
    step.result = result_in(home)
    step.status = "complete" if step.result and step.result.status == "complete" else "interrupted"


def _changes(before: StudyStep, now: StudyStep) -> list[str]:
    old, new = ({"run": step.run, **step.settings} for step in (before, now))

    def described(key: str) -> str:
        if key.endswith(_CHECKSUM):
            return f"the {key.removesuffix(_CHECKSUM)} file has other contents"
        was, is_now = (json.dumps(side[key]) if key in side else "not set" for side in (old, new))
        return f"{key} was {was}, and is now {is_now}"

    return [described(key) for key in old | new if old.get(key) != new.get(key)]


def _plan(study: Study) -> object:
    return (
        study.name,
        _machine(study),
        [(step.folder, step.run, step.settings) for step in study.steps],
    )
