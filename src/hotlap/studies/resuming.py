"""Finding a study that was stopped, and deciding which of its steps still stand."""

import json
from contextlib import suppress
from pathlib import Path

from hotlap.errors import BadInput
from hotlap.results import folder as folders
from hotlap.results.schema import AnyRecord
from hotlap.results.study import Study, StudyStep

_CHECKSUM = "_checksum"


def default_folder(study: Study) -> Path:
    """The latest unfinished run of this very study under `runs/`, or else a new folder."""
    fresh = folders.fresh_name(study.kind, study.name)
    for folder in sorted(fresh.parent.glob(f"{study.kind}-*"), reverse=True):
        with suppress(BadInput, OSError):
            before = folders.read_record(folder)
            stopped = before.status in ("running", "interrupted") and not folders.is_in_use(folder)
            if stopped and isinstance(before, Study) and _plan(before) == _plan(study):
                return folder
    return fresh


def take_over(study: Study, folder: Path) -> None:
    """Give `study` what is already done in `folder`, unless that was done with other settings."""
    earlier: dict[str, StudyStep] = {}
    if (folder / folders.RESULT).exists():
        before = folders.read_record(folder)
        assert isinstance(before, Study), "claiming the folder has checked this"
        if before.name != study.name:
            raise BadInput(f"{folder} holds the study {before.name}. Choose another --out.")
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


def _take_over_step(step: StudyStep, before: StudyStep | None, study: Study, home: Path) -> None:
    remedy = f"Choose another --out, or remove {home} to run that step again."
    if before is None:
        raise BadInput(f"{home} is in the way of step {step.name!r}. {remedy}")
    if before.status in ("failed", "unavailable") and _changes(before, step):
        return  # it was mended, and starts afresh
    if changes := _changes(before, step):
        raise BadInput(
            f"the file or the options have changed since step {step.name!r} ran: "
            f"{'; '.join(changes)}. {remedy}"
        )
    source = next((s for s in study.steps if s.name == step.settings.get("weights_from")), None)
    if source and source.status != "complete":
        raise BadInput(
            f"step {step.name!r} used weights that {source.name!r} must train again. {remedy}"
        )
    # Its own folder decides: a kill can fall between its last write and the study's.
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
    return study.name, [(step.folder, step.run, step.settings) for step in study.steps]
