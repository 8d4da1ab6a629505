"""What a knob is. A new one is a subclass of `Knob` in any file of this package."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from hotlap.basics.defaults import TOLERANCE
from hotlap.engines.int8_search import Samples
from hotlap.engines.signature import Flat
from hotlap.errors import BadInput, unknown
from hotlap.generation.hooks import Generation
from hotlap.knobs.opportunities import Opportunity
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.recipe import MODES, Mode, Value
from hotlap.results.models import Footprint, Node
from hotlap.results.schema import Risk

NO_EFFECT = "no effect: "
NEVER_CALLED = f"{NO_EFFECT}the step never calls model(...)"


@dataclass
class Context:
    """What the knobs of one recipe share with each other and with the step."""

    mode: Mode
    device: torch.device
    scratch: Path
    # True in a process that only checks results, where random draws must match the baseline's.
    matching_draws: bool = False
    threads: int | None = None
    non_blocking: bool = False
    # The model is one that hotlap loaded and never hands out, so nothing can edit it.
    has_private_weights: bool = False
    # The knob that replaces eager execution, if any.
    backend: str | None = None
    # A script moves its own batches, and may change its data set between epochs.
    is_script: bool = False
    # The user's job itself, not a trial: where a knob finds itself wrong, the job must go on.
    is_real: bool = False
    # Set by a knob that needs more of a script's calls before it runs as it will from then on.
    is_preparing: bool = False
    # Such a knob must now make do with the calls that it has seen.
    ends_preparing: bool = False
    # hotlap itself is reading the outputs, which says nothing of what the job reads.
    is_checking: bool = False
    # The models whose calls are deferred, which several knobs ask for together.
    deferred: list[Any] = field(default_factory=list)
    scaler: torch.amp.GradScaler = field(
        default_factory=lambda: torch.amp.GradScaler("cpu", enabled=False)
    )
    # Asked at each call: a script's loss can be scaled only as long as it keeps to some rules.
    may_autocast: Callable[[], bool] = lambda: True
    tolerance: float = TOLERANCE
    recipe: Mapping[str, Value] = field(default_factory=dict)
    # Told a knob's name and a message, when the knob gives way to the original code.
    on_fall_back: Callable[[str, str], None] = lambda name, message: warnings.warn(
        f"hotlap: {name} {message}", stacklevel=2
    )
    # The step is one piece of work, whose phases can be timed only by taking it apart.
    hides_phases: bool = False
    # A knob does the work of this many of a script's steps in one of them.
    steps_in_a_burst: int = 1
    # For quantizing: what a workload's training data gives this part of its model, and in whole
    # batches if that is asked for. A script's calls are recorded instead.
    training_samples: Callable[[Flat, bool], Samples] = field(init=False)
    # The settings that an engine carries out in place of their own knobs.
    delegated: dict[str, Value] = field(default_factory=dict)
    # Where exports of this very job are kept, for all processes of the run.
    exports: Path = field(init=False)


@dataclass
class Code:
    """Plain PyTorch lines, by where they go in a script."""

    imports: tuple[str, ...] = ()
    process: tuple[str, ...] = ()
    loader: dict[str, object] = field(default_factory=dict)
    model: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    optimizer_arguments: str = ""
    inputs: tuple[str, ...] = ()
    around_forward: str = ""
    scaled: bool = False


class Role(Enum):
    """What a knob acts on, which decides what it can be combined with."""

    SETTING = auto()
    # PyTorch's kernels, so under an engine it does nothing unless that carries it out.
    KERNELS = auto()
    # It replaces eager execution. A recipe can have only one backend or engine.
    BACKEND = auto()
    # A backend outside PyTorch.
    ENGINE = auto()
    # How an engine runs a file, and not the file.
    SERVING = auto()
    # It makes another model, whose outputs are not the baseline's.
    MODEL = auto()

    @property
    def is_backend(self) -> bool:
        return self in (Role.BACKEND, Role.ENGINE)


class Knob:
    """One speed-up. The class describes it; an instance applies one value through its hooks."""

    # Those whose files have been imported.
    by_name: ClassVar[dict[str, type["Knob"]]] = {}

    name: ClassVar[str]
    summary: ClassVar[str]
    # The first choice is the one that leaves things alone. No choices means a whole number.
    choices: ClassVar[tuple[str, ...]] = ("off", "on")
    minimum: ClassVar[int] = 1
    role: ClassVar[Role] = Role.SETTING
    modes: ClassVar[tuple[str, ...]] = MODES
    # Hooks run in this order, so a later knob wraps the call of an earlier one.
    order: ClassVar[int] = 50
    # "off" undoes the user's own setting, instead of just adding nothing.
    turns_off: ClassVar[bool] = False
    # The knobs that carry this one out, with the values that they get if the recipe has none.
    needs: ClassVar[Mapping[str, Value]] = {}
    is_for_cuda: ClassVar[bool] = False
    # Prepares again for each new input shape.
    fixes_shapes: ClassVar[bool] = False
    # It keeps what the first epoch computed for each sample, and gains only in later ones.
    fills_cache: ClassVar[bool] = False
    # It runs the model's operators at other times than its layers are called.
    hides_layers: ClassVar[bool] = False
    # Of a knob that acts on the model: it can gain where the job calls `generate`.
    suits_generation: ClassVar[bool] = False
    # Only hotlap can do it, so a script gets the lines that call `hotlap.use`.
    needs_hotlap: ClassVar[bool] = False
    # How many of the first calls may be slow because they prepare something.
    slow_calls: ClassVar[int] = 1
    # Empty for a knob that `tune` never touches.
    why_no_opportunity: ClassVar[str] = "unlikely to help on this device"

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Knob.by_name[cls.name] = cls

    def __init__(self, value: Any, context: Context) -> None:
        self.value = value
        self.context = context
        self._said: set[str] = set()

    def say(self, message: str, kind: str = "") -> None:
        """Tell the user that the knob gives way: once for each `kind`, or else for each message."""
        if (key := kind or message) not in self._said:
            self._said.add(key)
            self.context.on_fall_back(self.name, message)

    @classmethod
    def parse(cls, value: Value) -> Value:
        if not cls.choices:
            if not isinstance(value, int) or value < cls.minimum:
                raise BadInput(f"{cls.name} takes a whole number from {cls.minimum}, not {value!r}")
            return value
        word = str(value).replace("_", "-")
        word = {"0": "off", "1": "on"}.get(word, word)
        if word not in cls.choices:
            raise unknown(f"value for {cls.name}:", value, cls.choices)
        return word

    @classmethod
    def is_off(cls, value: Value) -> bool:
        return (value,) == cls.choices[:1]

    @classmethod
    def acts(cls, value: Value) -> bool:
        return cls.turns_off or not cls.is_off(value)

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "exact"

    @classmethod
    def needs_for(cls, value: Value) -> Mapping[str, Value]:
        return cls.needs

    @classmethod
    def carries_out(cls, value: Value) -> Mapping[str, tuple[str, ...]]:
        """Of an engine: the values of other knobs that it applies in its own way."""
        return {}

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        """Why this value can't be used, if it can't."""
        return None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        """What it could gain in the recorded job, and with which settings."""
        return []

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        """A rough guess at the time spent compiling or exporting."""
        return 0.0

    @classmethod
    def why_untried(cls, situation: Situation) -> str:
        """Where it found no opportunity."""
        return cls.why_no_opportunity

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        raise NotImplementedError

    def on_process(self) -> None:
        pass

    def on_model(self, model: nn.Module) -> None:
        pass

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        return loader

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        return forward

    def while_generating(self, generation: Generation) -> AbstractContextManager[Any]:
        """Around each call of Hugging Face's `generate`."""
        return nullcontext()

    def around_step(
        self, step: Forward, optimizer: torch.optim.Optimizer, parts: Sequence[object]
    ) -> Forward:
        """`step(batch)` updates and gives the loss, with these `parts`. A script has no such."""
        return step

    def check(self) -> str:
        """Check what replaying the baseline's batches can't show. Raises Rejected if it fails."""
        return ""

    def cached_share(self, growth: float, samples: float) -> float:
        """With `fills_cache`: the share it would serve of `samples`, `growth` times those seen."""
        return 1.0

    def compilations(self) -> int:
        """How often it has compiled or exported, so that such steps can be timed apart."""
        return 0

    def read_back(self) -> str:
        """What really ran, after some steps. Raises HotlapError if that was something else."""
        raise NotImplementedError

    def read_back_of(self, name: str) -> str:
        """The same, for a setting that it carries out."""
        raise NotImplementedError

    def footprint(self) -> Footprint | None:
        """Of the model file that it runs, if it runs one."""
        return None

    def nodes(self, runs: int) -> list[Node]:
        """The times inside an engine, where PyTorch's profiler can't see."""
        return []
