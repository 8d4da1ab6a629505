"""A TARGET and the options that shape it."""

import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from hotlap.basics.files import expanded
from hotlap.errors import BadInput, flag, missing_file, unknown
from hotlap.processes.preloading import leading_imports
from hotlap.recipe import MODES, Mode

# A script that is run as `python -m NAME` has this before its name.
MODULE = "-m "
HF = "hf:"
NO_GRAD_CALLS = ("step", "validation")
OPTIMIZERS = ("adam", "adamw", "sgd")


@dataclass(frozen=True)
class TargetSpec:
    target: str
    mode: Mode = "train"
    data: str | os.PathLike[str] | None = None
    weights: str | os.PathLike[str] | None = None
    batch_size: int | None = None
    image_size: int | None = None
    num_classes: int | None = None
    normalize: str | None = None
    input_shape: tuple[int, ...] | None = None
    device: str | None = None
    seed: int = 0
    subset: int | None = None
    pretrained: bool = False
    freeze_backbone: bool = False
    optimizer: str | None = None
    lr: float | None = None
    weight_decay: float | None = None
    max_new_tokens: int | None = None
    # How to read a script's loop, where hotlap would otherwise guess.
    batch_dim: int | None = None
    no_grad_calls: str | None = None
    # A script's own arguments.
    arguments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise unknown("mode", self.mode, MODES)
        if self.is_model_file:
            object.__setattr__(self, "mode", "infer")
        for name in ("batch_size", "image_size", "num_classes", "subset", "max_new_tokens"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise BadInput(f"{flag(name)} must be at least 1, not {value}")
        if not self.is_script:
            self.refuse("batch_dim", "no_grad_calls", reason="it is for scripts")
        if self.batch_dim is not None and self.batch_dim < 0:
            raise BadInput(f"--batch-dim counts from 0, so it can't be {self.batch_dim}")
        if self.no_grad_calls not in (None, *NO_GRAD_CALLS):
            raise unknown("value of --no-grad-calls", self.no_grad_calls, NO_GRAD_CALLS)
        if self.optimizer not in (None, *OPTIMIZERS):
            raise unknown("optimizer", self.optimizer, OPTIMIZERS)
        if not all(0 <= (value or 0) < math.inf for value in (self.lr, self.weight_decay)):
            raise BadInput("--lr and --weight-decay must be finite, and not negative")
        if self.input_shape is not None and min(self.input_shape, default=0) < 1:
            raise BadInput(f"--input-shape needs sizes of at least 1, not {self.input_shape}")

    @property
    def is_model_file(self) -> bool:
        """Such a target is for inference, whatever the mode."""
        return self.target.lower().endswith((".onnx", ".pt2")) and not self.is_hf

    @property
    def is_hf(self) -> bool:
        return self.target.startswith(HF)

    @property
    def is_script(self) -> bool:
        return is_script(self.target)

    def slow_imports(self) -> list[str]:
        """The libraries that each worker would begin by importing."""
        if self.target.startswith("timm:"):
            return ["timm"]
        if self.is_hf:  # the package itself is lazy: its cost comes with these names
            names = ("PreTrainedModel", "AutoModel", "AutoTokenizer")
            return ["transformers", *(f"transformers.{name}" for name in names)]
        file = self.target if self.is_script else self.target.rpartition(":")[0]
        return leading_imports(expanded(file)) if file.endswith(".py") else []

    def require_files(self) -> None:
        """It needs no torch, so a mistyped name is reported at once."""
        function_file = self.target.rpartition(":")[0]
        for what, file, is_named in (
            ("weights file", self.weights or "", self.weights),
            ("model file", self.target, self.is_model_file),
            ("script", self.target, self.is_script and not self.target.startswith(MODULE)),
            ("target file", function_file, function_file.endswith(".py")),
        ):
            if is_named and not expanded(file).is_file():
                raise missing_file(what, Path(file))

    def refuse(self, *options: str, reason: str) -> None:
        """For options that would otherwise be ignored."""
        for option in options:
            if getattr(self, option) is not None:
                raise BadInput(f"{flag(option)} doesn't apply: {reason}")


def is_script(target: str) -> bool:
    return target.endswith(".py") or target.startswith(MODULE)


def split_arguments(typed: str) -> tuple[str, tuple[str, ...]]:
    """The target and the script's arguments in "train.py -- --lr 0.1"."""
    target, _, arguments = typed.partition(" -- ")
    return (target, tuple(shlex.split(arguments))) if is_script(target) else (typed, ())
