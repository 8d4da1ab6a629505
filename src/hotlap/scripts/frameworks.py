"""The frameworks that run a script's loop for it, and a recipe in terms of their options."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

TRAINER, LIGHTNING, ACCELERATE = "TrainingArguments", "Trainer", "Accelerator"
_PACKAGES = {
    TRAINER: ("transformers",),
    LIGHTNING: ("lightning", "pytorch_lightning"),
    ACCELERATE: ("accelerate",),
}


@dataclass(frozen=True)
class Framework:
    """`name` is that of the class which takes its options."""

    name: str
    clips_gradients: bool = False

    def is_made_by(self, maker: object) -> bool:
        return isinstance(maker, type) and _derives(maker, _PACKAGES[self.name], self.name)

    def amp_options(self, precision: str, device: str, is_fused: bool) -> dict[str, str]:
        """As with the others: empty where it has no options that do this."""
        if device == "cpu" and precision == "fp16":  # they would choose another precision
            return {}
        if self.name == TRAINER:
            return {precision: "True"} | ({"use_cpu": "True"} if device == "cpu" else {})
        if self.name == ACCELERATE:
            return {"mixed_precision": f'"{precision}"'}
        if is_fused and self.clips_gradients:  # Lightning refuses the three together
            return {}
        return {"precision": f'"{precision.removeprefix("fp")}-mixed"'}

    def loader_options(self, arguments: dict[str, str]) -> dict[str, str]:
        if self.name != TRAINER or "batch_size" in arguments:
            return {}
        return {f"dataloader_{key}": value for key, value in arguments.items()}

    def optimizer_options(self, optimizer: str | None, arguments: dict[str, str]) -> dict[str, str]:
        if (self.name, optimizer, list(arguments)) != (TRAINER, "AdamW", ["fused"]):
            return {}
        return {"optim": '"adamw_torch_fused"' if arguments["fused"] == "True" else '"adamw_torch"'}


def framework_of(frames: Sequence[FrameType]) -> Framework | None:
    """From the stack of a loop that is held between two steps."""
    for owner in (frame.f_locals.get("self") for frame in frames):
        if is_hugging_face_trainer(owner):
            return Framework(TRAINER)
        if _derives(type(owner), _PACKAGES[LIGHTNING], "Trainer"):
            return Framework(LIGHTNING, bool(getattr(owner, "gradient_clip_val", None)))
    state = sys.modules.get("accelerate.state")
    return Framework(ACCELERATE) if state and state.is_initialized() else None


def is_hugging_face_trainer(value: Any) -> bool:
    return _derives(type(value), _PACKAGES[TRAINER], "Trainer")


def _derives(kind: type, packages: Sequence[str], name: str) -> bool:
    return any(
        base.__name__ == name and base.__module__.partition(".")[0] in packages
        for base in kind.__mro__
    )
