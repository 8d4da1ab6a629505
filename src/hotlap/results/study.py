"""The stored result of a study. The rules in `schema` hold here too."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from hotlap.results.schema import FORMAT, AnyRecord, Environment, Status

StepStatus: TypeAlias = Literal[
    "waiting", "running", "complete", "interrupted", "failed", "unavailable"
]


class StudyStep(Struct, kw_only=True):
    name: str
    about: str = ""
    run: str
    # Its run folder, from the study's.
    folder: str
    # All that it is run with, which a resumed study compares with the file's.
    settings: dict[str, Any]
    # Its accuracies come from training that the quick sizes cut down.
    too_short_to_rank: bool = False
    status: StepStatus = "waiting"
    reason: str = ""
    result: AnyRecord | None = None


class Summary(Struct, kw_only=True):
    """A table that joins the named steps: one below the other, or side by side."""

    title: str
    steps: list[str]
    side_by_side: bool = False


class Study(Struct, kw_only=True, tag_field="kind", tag="study"):
    format: int = FORMAT
    status: Status = "running"
    started: str
    # Of all sittings together.
    elapsed_seconds: float = 0.0
    environment: Environment
    name: str
    about: str = ""
    # Whether the file's quick sizes are in use.
    quick: bool
    notes: list[str] = []
    steps: list[StudyStep]
    tables: list[Summary] = []
    # Where it last ran, which tells a copy of it how the paths in its settings have moved.
    folder: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def source_of_weights(self, step: StudyStep) -> StudyStep | None:
        name = step.settings.get("weights_from")
        return next((each for each in self.steps if each.name == name), None)
