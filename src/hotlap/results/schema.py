"""The contents of `result.json`. docs/formats.md describes them for readers.

Stored results must open in every later release: give each new field a default, and never rename
or reinterpret one without raising FORMAT and adding a migration.
"""

from datetime import datetime
from typing import Literal, TypeAlias

from msgspec import Struct

from hotlap.recipe import Mode, Value
from hotlap.results.models import Artifact, Footprint, Inference, Node, SavedModel
from hotlap.results.profile import (
    CallRow,
    Finding,
    GenerationProfile,
    Layer,
    Memory,
    Operator,
    Phases,
    Roofline,
    ScriptLine,
    Step,
    Totals,
)
from hotlap.results.training import Epoch, Plan, Ranks, Score, Trained
from hotlap.stats.speedup import Speedup

FORMAT = 1

Verdict: TypeAlias = Literal[
    "faster", "slower", "same", "unresolved", "rejected", "failed", "unavailable", "inconclusive"
]
Risk: TypeAlias = Literal["exact", "same distribution", "approximate", "model-changing"]
Status: TypeAlias = Literal["running", "complete", "interrupted", "failed"]


class Environment(Struct, kw_only=True):
    hotlap: str
    python: str
    system: str
    cpu: str
    cores: int
    memory_bytes: int
    device: str
    device_name: str
    threads: int
    packages: dict[str, str]


class Job(Struct, kw_only=True):
    target: str
    mode: Mode
    data: str
    generated_data: bool
    batch_size: int
    parameters: int
    seed: int
    # The user's own script, which hotlap attached to.
    script: bool = False
    arguments: list[str] = []
    # A step is a whole generation, and the tokens that are counted are its new ones.
    generates: bool = False


class Latency(Struct):
    p50: float | None
    p90: float | None
    p99: float | None


class Pair(Struct, kw_only=True):
    """Raw times of one process, in seconds, beside those of the baseline in the same rounds."""

    per_sample: list[float]
    baseline_per_sample: list[float]
    steps: list[float]
    in_turns: bool = True


class WholeJob(Struct, kw_only=True):
    """An estimate, from a part of the data. The epochs' times are those of their steps alone."""

    seconds: float
    epochs: float
    epochs_assumed: bool
    # From starting Python to the first step, the recipe's start-up, and Python's exit.
    setup_seconds: float
    first_epoch_seconds: float
    later_epoch_seconds: float | None
    # Over all the epochs; None where it was not timed.
    validation_seconds: float | None
    # With a knob that fills a cache: the share of the samples that it has room for.
    cached_share: float | None


class Measured(Struct, kw_only=True):
    """What is known of one recipe. The baseline is one of these."""

    recipe: dict[str, Value]
    seconds: float | None = None
    samples: float | None = None
    samples_per_second: float | None = None
    # Of text, without the padding. In a job that generates, the new tokens.
    tokens_per_second: float | None = None
    latency: Latency | None = None
    phases: Phases | None = None
    peak_bytes: int | None = None
    startup_seconds: float | None = None
    recompile_seconds: float = 0.0
    metric: float | None = None
    trained: Trained | None = None
    effects: dict[str, str] = {}
    timings: list[Pair] = []
    footprint: Footprint | None = None
    inference: list[Inference] = []
    whole_job: WholeJob | None = None


class ChangedText(Struct):
    """What `generate` made of a prompt. The prompt is empty where it was no text."""

    prompt: str
    baseline: str
    variant: str


class Variant(Measured, kw_only=True):
    name: str
    verdict: Verdict
    reason: str
    speedup: Speedup | None = None
    risk: Risk = "exact"
    check: str = ""
    payback_steps: int | None = None
    changed_texts: list[ChangedText] = []


class Contribution(Struct, kw_only=True):
    knob: str
    value: Value
    speedup: Speedup
    method: Literal["left out", "added", "together"]


class Patch(Struct, kw_only=True):
    """A unified diff of a script's files, whose paths start from `folder`."""

    diff: str
    folder: str
    uses_hotlap: bool


class Best(Variant, kw_only=True):
    contributions: list[Contribution] = []
    code: str = ""
    patch: Patch | None = None
    # On the whole job, start-up included, where its length is known.
    saved_seconds: float | None = None


class Sweep(Struct, kw_only=True):
    knob: str
    variants: list[str]
    sweet_spot: Value | None = None
    stopped: str = ""


class Gate(Struct, kw_only=True):
    """`--fail-above`: it trips when a variant is shown to be slower by more than this fraction."""

    fail_above: float
    tripped: bool = False


class Record(Struct, kw_only=True, tag_field="kind"):
    format: int = FORMAT
    status: Status = "running"
    started: str
    elapsed_seconds: float = 0.0
    environment: Environment
    job: Job
    notes: list[str] = []

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def made_files(self) -> list[str]:
        """The files in the run folder that can't be drawn from this record."""
        return []


class Comparison(Record, kw_only=True, tag="compare"):
    baseline: Measured
    variants: list[Variant] = []
    sweeps: list[Sweep] = []
    metric_name: str | None = None
    metric_samples: int = 0
    accuracy_checked: bool = False
    tolerance: float
    # The other target of `--against`, which is then the first variant.
    against: str | None = None
    gate: Gate | None = None


class Tuning(Comparison, kw_only=True, tag="tune"):
    budget_seconds: float
    best: Best | None = None
    untried: dict[str, str] = {}
    findings: list[Finding] = []
    artifact: Artifact | None = None
    job_steps: int | None = None
    # Where time ran out: the budget that would have been enough.
    budget_needed: float | None = None

    def made_files(self) -> list[str]:
        return self.artifact.files if self.artifact else []


class Profile(Record, kw_only=True, tag="profile"):
    recipe: dict[str, Value]
    effects: dict[str, str]
    step: Step
    overhead: float
    phases: Phases
    totals: Totals
    findings: list[Finding] = []
    layers: list[Layer]
    calls: list[CallRow]
    operators: list[Operator]
    without_formula: list[str]
    memory: Memory
    roofline: Roofline
    timings: list[float]
    files: list[str]
    ranks: Ranks | None = None
    nodes: list[Node] = []
    # Of a script: its validation, spread over the steps. It is no part of `step`.
    validation_seconds: float = 0.0
    lines: list[ScriptLine] = []
    generation: GenerationProfile | None = None

    def made_files(self) -> list[str]:
        return self.files

    @property
    def attributed_seconds(self) -> float:
        """The step as the layer pass saw it, which layers' shares are of."""
        return self.step.seconds - self.totals.unattributed_seconds


class Training(Record, kw_only=True, tag="train"):
    recipe: dict[str, Value]
    effects: dict[str, str] = {}
    plan: Plan
    optimizer: str
    classes: list[str] = []
    initial: Score | None = None
    epochs: list[Epoch] = []
    metric: float | None = None
    score: Score | None = None
    seconds_to_target: float | None = None
    ranks: Ranks | None = None
    operators: list[Operator] = []
    files: list[str] = []
    # Of `--qat`: the float, post-training and QAT files.
    models: list[SavedModel] = []

    def made_files(self) -> list[str]:
        return self.files


class Export(Record, kw_only=True, tag="export"):
    recipe: dict[str, Value]
    effects: dict[str, str] = {}
    models: list[SavedModel] = []
    # Of the model in PyTorch.
    score: Score | None = None

    def made_files(self) -> list[str]:
        return [name for model in self.models if model.artifact for name in model.artifact.files]


AnyRecord: TypeAlias = Comparison | Tuning | Profile | Training | Export


def timestamp() -> str:
    """Now, as a record's `started`."""
    return datetime.now().astimezone().isoformat(timespec="seconds")
