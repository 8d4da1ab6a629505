"""A recipe that takes part in trials, and the executor that trials run it with."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from hotlap.recipe import Value
from hotlap.results.models import Footprint, Inference
from hotlap.results.schema import ChangedText, Verdict
from hotlap.results.training import Trained
from hotlap.runners.stepper import Steps
from hotlap.scripts.validation_time import Validation
from hotlap.targets.packing import PackedJob

# With steps of more than this, a search can afford only a few for each recipe.
SLOW_STEP_SECONDS = 0.25
# For training whose length is unknown. Inference is taken to read its data once.
ASSUMED_EPOCHS = 10


@dataclass(frozen=True)
class Length:
    """Of the whole job. Each number of steps is None where it is unknown."""

    steps: int | None
    epoch_steps: int | None
    batch_size: int
    trains: bool

    @property
    def epochs(self) -> float:
        if not self.steps:
            return ASSUMED_EPOCHS if self.trains else 1.0
        return max(1.0, self.steps / (self.epoch_steps or self.steps))

    @property
    def is_one_epoch(self) -> bool:
        """Without a loader there is no telling whether samples come again."""
        return self.epochs == 1 and bool(self.epoch_steps or not self.steps)


class Stopped(Exception):
    """This variant can't go on. It costs one row, never the run."""

    def __init__(self, verdict: Verdict, reason: str, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.verdict, self.reason, self.out_of_memory = verdict, reason, out_of_memory


class Isolation(IntEnum):
    """Which other workers may be alive beside a variant's. It narrows when memory runs out."""

    SHARED = 0
    WITH_ANCHOR = 1
    ALONE = 2


@dataclass(eq=False)
class Entry:
    name: str
    recipe: dict[str, Value]
    # The next smaller size in a sweep: if that ran out of memory, this isn't tried.
    follows: "Entry | None" = None
    # For `--against`: what to run in the baseline's place.
    other_target: PackedJob | None = None
    isolation: Isolation = Isolation.SHARED
    stopped: Stopped | None = None
    cut_short: bool = False

    check: str = ""
    changed_texts: list[ChangedText] = field(default_factory=list)
    judged: bool = False
    swept: bool = False
    metric: float | None = None
    trained: Trained | None = None
    effects: dict[str, str] = field(default_factory=dict)
    peak_bytes: int | None = None
    footprint: Footprint | None = None
    inference: list[Inference] = field(default_factory=list)
    # Seconds and samples in each process, from applying the recipe to the end of warm-up.
    first_steps: list[tuple[float, int]] = field(default_factory=list)
    recompile_seconds: float = 0.0
    # The baseline's, from before any race. They give its time if no variant ever runs.
    lone_blocks: list[Steps] = field(default_factory=list)
    # Where timing the phases would slow the step, they come from a block of their own.
    phase_block: Steps | None = None
    opening_seconds: list[float] = field(default_factory=list)
    # The job's own set-up in each process, and its validation once that has been timed.
    setup_seconds: list[float] = field(default_factory=list)
    validation: Validation | None = None
    # How many times as long as the job's mean step one of its first epoch takes.
    filling_factor: float = 1.0
    # The baseline has it.
    length: Length | None = None

    @property
    def is_running(self) -> bool:
        return self.stopped is None and not self.cut_short

    def startup_seconds(self, per_sample: float, process: int = 0) -> float:
        """What its first steps took beyond steady ones. Later processes find the caches filled."""
        seconds, samples = self.first_steps[process] if self.first_steps else (0.0, 0)
        return max(0.0, seconds - samples * per_sample * self.filling_factor)


class Bench(Protocol):
    """Runs entries. The real one uses processes; tests use one with a fake clock.

    Its methods raise Stopped for a variant that can't go on, and OutOfTime past the deadline.
    """

    deadline: float

    def now(self) -> float: ...

    def has_room(self) -> bool:
        """Whether one more worker should fit in memory."""

    def is_open(self, entry: Entry) -> bool: ...

    def open(self, entry: Entry) -> None:
        """Start a fresh process, check its results if that costs little, and warm it up."""

    def run_block(self, entry: Entry) -> Steps: ...

    def inspect(self, entry: Entry) -> None:
        """Read back its peak memory and what really ran."""

    def verify(self, entry: Entry) -> None:
        """Make the checks that `open` left, and hold an approximate recipe to the metric."""

    def judge(self, entry: Entry) -> None:
        """The same, with all else that a reported result needs."""

    def close(self, entry: Entry) -> None: ...
