"""The training step as CUDA graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hotlap.errors import HotlapError
from hotlap.graphs.passes import Passes
from hotlap.graphs.replayer import Tally
from hotlap.graphs.whole_step import WholeStep
from hotlap.knobs.base import NO_EFFECT, Code, Knob
from hotlap.knobs.execution.compilation import CUDA_GRAPH_MODES
from hotlap.knobs.opportunities import Opportunity, eager_execution, gain_of, saved_by_graph
from hotlap.knobs.optimizer.fused_optimizer import FusedOptimizer
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.recipe import Value


class CudaGraph(Knob):
    """One graph where hotlap takes the step. Otherwise two for each model."""

    name = "cuda_graph"
    summary = "Launch a training step's kernels all at once, by replaying a CUDA graph"
    modes = ("train",)
    order = 90  # around all else, so that a replay skips their Python too
    is_for_cuda = True
    fixes_shapes = True
    slow_calls = 9  # watching, compiling, capturing and comparing, after the checked steps

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device != "cuda":
            return "cuda_graph needs a CUDA GPU"
        return _conflict(situation.compile_mode)

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        gain = gain_of(saved_by_graph(situation, calls=0.9, fusing=0.0, convolutions=0.0))
        return [Opportunity({cls.name: "on"}, gain, eager_execution(situation))]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        advice = (
            "# cuda_graph=on has no short form. The nearest is to compile the model with",
            '# mode="reduce-overhead", which leaves the optimizer outside its graphs.',
        )
        return Code(process=advice)

    def on_process(self) -> None:
        self._whole: Tally | None = None
        self._why_not_whole: str | None = None
        self._passes: list[Tally] = []

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        self._passes.append(Tally(self._on_model_blocked))
        passes = Passes(forward, model, lambda: self.context.may_autocast(), self._passes[-1])
        if conflict := _conflict(self.context.recipe.get("compile")):
            passes.block(conflict)

        def graphed_forward(*args: Any, **kwargs: Any) -> Any:
            is_wanted = torch.is_grad_enabled() and not self.context.hides_phases
            return (passes if is_wanted else forward)(*args, **kwargs)

        return graphed_forward

    def around_step(self, step: Forward, optimizer: Optimizer, parts: Sequence[object]) -> Forward:
        self._why_not_whole = self._why_unfit(optimizer, parts)
        if self._why_not_whole:
            return step
        if "fused_optimizer" not in self.context.recipe and self._whole is None:
            fusing = FusedOptimizer("on", self.context)  # the other kernels count steps on the host
            fusing.on_process()
            fusing.on_optimizer(optimizer)
        self._whole, self.context.hides_phases = Tally(self._on_step_blocked), True
        return WholeStep(step, optimizer, parts, self.context.device, self._whole)

    def check(self) -> str:
        return "each graph is compared with the plain code before it is timed"

    def compilations(self) -> int:
        return sum(each.preparations for each in self._tallies())

    def read_back(self) -> str:
        if self._whole and not self._whole.blocker:
            return _described("the whole step is one graph", [self._whole])
        blockers = [each.blocker for each in self._passes if each.blocker]
        if not (running := [each for each in self._passes if each.replays and not each.blocker]):
            if blockers and any(each.replays for each in self._tallies()):
                raise HotlapError(f"cuda_graph stopped part of the way: {blockers[0]}")
            return NO_EFFECT + next(iter(blockers), "no training call came often enough to capture")
        effect = _described("a graph each for the forward and the backward pass", running)
        if self._why_not_whole:
            effect += f"; not the whole step, since {self._why_not_whole}"
        return effect + "".join(f"; none for one model, since {each}" for each in blockers)

    def _tallies(self) -> list[Tally]:
        return [*self._passes, *([self._whole] if self._whole else [])]

    def _why_unfit(self, optimizer: Optimizer, parts: Sequence[object]) -> str | None:
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for module in (part for part in parts if isinstance(part, nn.Module)):
            if any(each.requires_grad and id(each) not in held for each in module.parameters()):
                return "some weights get gradients, but are not in the optimizer"
        if self.context.scaler.is_enabled():
            return "the GradScaler decides in Python whether to update"
        if self.context.recipe.get("fused_optimizer") == "off":
            return "only a fused optimizer can be captured"
        situation = Situation(mode="train", optimizer=type(optimizer).__name__)
        return FusedOptimizer.unavailable("on", situation)

    def _on_step_blocked(self, reason: str) -> None:
        self._why_not_whole, self.context.hides_phases = reason, False
        self.context.on_fall_back(self.name, f"can't replay the whole step: {reason}")

    def _on_model_blocked(self, reason: str) -> None:
        self.context.on_fall_back(self.name, f"leaves the model as it is: {reason}")


def _conflict(compile_mode: Value | None) -> str | None:
    if compile_mode in CUDA_GRAPH_MODES:
        return f"compile={compile_mode} has CUDA graphs of its own: use compile=on with cuda_graph"
    return None


def _described(effect: str, tallies: Sequence[Tally]) -> str:
    replays, calls = (sum(getattr(each, key) for each in tallies) for key in ("replays", "calls"))
    if not replays:
        return f"{NO_EFFECT}no batch's shape came often enough to capture"
    return f"{effect}, replayed in {replays:,} of {calls:,} calls"
