"""The parts of a stored profile. The rules in `schema` hold here too."""

from typing import Literal

from msgspec import Struct

PHASES = ("data", "transfer", "forward", "backward", "optimizer", "other")


class Phases(Struct):
    """Seconds in a step, which they add up to."""

    data: float = 0.0
    transfer: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    other: float = 0.0

    @property
    def total(self) -> float:
        return sum(getattr(self, phase) for phase in PHASES)


class Step(Struct, kw_only=True):
    seconds: float
    samples: float
    count: int
    # Between blocks of steps: the interquartile range, as a share of the median.
    noise: float
    page_faults: float
    kernel_seconds: float
    # Of text: the real tokens in a step, and all its positions with the padding.
    tokens: float | None = None
    positions: float | None = None


class Totals(Struct, kw_only=True):
    parameters: int
    forward_flops: int
    backward_flops: int
    peak_bytes: int
    saved_bytes: int
    # The step, less every layer's own time and the phases that have no layers. May be negative.
    unattributed_seconds: float


class Peaks(Struct, kw_only=True):
    flops_per_second: float
    bytes_per_second: float
    call_seconds: float


class Limit(Struct, kw_only=True):
    """What bounds some work, and how near that bound it ran (1 is at the limit)."""

    bound: Literal["compute", "memory", "overhead"]
    share: float
    compute_share: float
    memory_share: float


class Roofline(Struct, kw_only=True):
    peaks: Peaks
    step: Limit


class Layer(Struct, kw_only=True):
    """Figures are per step, and include children and all calls unless they say `own`."""

    path: str
    type: str
    parent: str | None
    functional: bool
    # TorchScript or compiled code, which can't be seen into.
    block: str | None
    calls: int | float
    forward_seconds: float
    backward_seconds: float
    own_forward_seconds: float
    own_backward_seconds: float
    forward_spread: float
    backward_spread: float
    own_forward_spread: float
    own_backward_spread: float
    forward_flops: int
    backward_flops: int
    own_flops: int
    parameters: int
    saved_bytes: int
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    limit: Limit | None = None

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def own_seconds(self) -> float:
        return self.own_forward_seconds + self.own_backward_seconds


class CallRow(Struct, kw_only=True):
    path: str
    type: str
    forward_seconds: float
    backward_seconds: float
    forward_spread: float
    hot: bool = False

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


class Operator(Struct, kw_only=True):
    """Per step, under torch.profiler. `layers` gives the own seconds that each caused."""

    name: str
    kernel: bool
    calls: float
    own_seconds: float
    total_seconds: float
    layers: dict[str, float]


class ScriptLine(Struct, kw_only=True):
    """A line of a script that takes time outside the model. `seconds` is for each step."""

    file: str
    line: int
    text: str
    kind: str
    seconds: float
    # Of the steps and the validation together.
    share: float
    # The phase in which most of that time fell, before any of it was counted as data.
    phase: str = "other"


class Memory(Struct, kw_only=True):
    """Bytes of tensors at the peak, by kind, and (seconds, bytes) over one step."""

    parameters: int
    gradients: int
    optimizer_state: int
    activations: int
    temporaries: int
    process_bytes: int
    timeline: list[tuple[float, int]]
    phase_starts: list[tuple[float, str]]

    @property
    def peak(self) -> int:
        held = self.parameters + self.gradients + self.optimizer_state
        return held + self.activations + self.temporaries


class Batching(Struct, kw_only=True):
    """How many times the tokens a second `generate` made on this many copies of a prompt."""

    prompts: int
    new_tokens: int
    speedup: float


class GenerationProfile(Struct, kw_only=True):
    """Means over steps. None is what could not be seen, as inside an engine."""

    by_hand: bool
    # In a batch, and the tokens that each starts from. For an encoder-decoder, the decoder's.
    texts: float
    prompt_tokens: float
    # In a step, over all its texts, without padding.
    new_tokens: float
    tokens_per_second: float
    first_token_seconds: float | None
    later_token_seconds: float | None
    # These six add up to the step.
    encoder_seconds: float
    prefill_seconds: float
    decode_seconds: float
    engine_seconds: float
    between_seconds: float
    around_seconds: float
    # The part of decoding that a cache would have held.
    recomputed_seconds: float
    cache_bytes: int | None
    # What the operators of one call of decoding read and write, and that rate over the machine's.
    decode_bytes: int | None
    bandwidth_share: float | None
    batching: Batching | None = None

    @property
    def seconds(self) -> float:
        in_models = self.encoder_seconds + self.prefill_seconds + self.decode_seconds
        return in_models + self.engine_seconds + self.between_seconds + self.around_seconds


class Finding(Struct, kw_only=True):
    code: str
    message: str
    evidence: str
    # The speed-up if the cost vanished; None where time is not what is at stake.
    max_gain: float | None
    command: str
    knobs: list[str] = []
    # Its share of the step, and the speed-up that is expected of the best fix.
    share: float | None = None
    gain: float | None = None
    # That fix, if it is a recipe.
    recipe: str = ""
