"""A recipe that takes part in trials, and the executor that trials run it with."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from hotlap.recipe import Value
from hotlap.results.models import Footprint, Inference
from hotlap.results.schema import Verdict
from hotlap.results.training import Trained
from hotlap.runners.stepper import Steps
from hotlap.targets.packing import PackedJob

# With steps of more than this, a search can afford only a few for each recipe.
SLOW_STEP_SECONDS = 0.25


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

    @property
    def is_running(self) -> bool:
        return self.stopped is None and not self.cut_short

    def startup_seconds(self, per_sample: float, process: int = 0) -> float:
        """What its first steps took beyond steady ones. Later processes find the caches filled."""
        seconds, samples = self.first_steps[process] if self.first_steps else (0.0, 0)
        return max(0.0, seconds - samples * per_sample)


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
