"""The parts of a stored training run. The rules in `schema` hold here too."""

from msgspec import Struct

from hotlap.results.profile import Phases


class Plan(Struct, kw_only=True):
    epochs: int = 1
    schedule: str = "constant"
    target_accuracy: float | None = None
    dry_run: bool = False
    qat: bool = False


class Score(Struct, kw_only=True):
    """A held-out metric, with the half-width of its 95% sampling interval."""

    name: str
    value: float
    error: float
    samples: int


class Epoch(Struct, kw_only=True):
    """`seconds` is the whole epoch's, without scoring and saving; `phases` are per step."""

    seconds: float
    samples: int
    steps: int
    samples_per_second: float
    loss: float
    metric: float | None
    learning_rate: float
    phases: Phases | None
    peak_bytes: int
    scoring_seconds: float


class Trained(Struct, kw_only=True):
    """What `compare --epochs` adds to a row."""

    epochs: list[Epoch]
    epoch_seconds: float
    total_seconds: float
    score: Score | None


class Rank(Struct, kw_only=True):
    """Per step. `waiting_seconds` is the end of its backward pass, spent on the others."""

    rank: int
    phases: Phases
    waiting_seconds: float


class Ranks(Struct, kw_only=True):
    backend: str
    ranks: list[Rank]
    # The least that any rank waits: the exchange itself, where no computing hides it.
    communication_seconds: float
    straggler: int | None
    samples_per_second: float
    # A script can't be run as one process alone, so it has neither.
    alone_samples_per_second: float | None
    scaling_efficiency: float | None
