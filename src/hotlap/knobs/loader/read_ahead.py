"""Batching an inference script whose loader gives one sample at a time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hotlap.batching.calls import PROVING_CALLS, BatchedCalls, Tally
from hotlap.batching.reading import Window, can_read_ahead, reading_ahead
from hotlap.knobs import registry
from hotlap.knobs.base import NO_EFFECT, Code, Context, Knob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.closeness import OUTPUT_BOUND, least_exact_bound, rounding_bound
from hotlap.recipe import Value
from hotlap.report.text import plural

# Of the model's time, where it wasn't measured. It only orders the trials.
_LIKELY_SAVED = 0.55


class ReadAhead(Knob):
    name = "read_ahead"
    summary = "Where a loader gives one sample at a time, run the model on the next ones together"
    modes = ("infer",)
    order = 80  # around the knobs that run the model, which so see the batch
    hides_layers = needs_hotlap = True
    slow_calls = PROVING_CALLS + 8  # it first watches the loader, and then compares its answers
    why_no_opportunity = "it is for a script whose DataLoader gives one sample at a time"

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._window, self._tally = Window(self._give_way), Tally()

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.architecture and not situation.is_script:  # `hotlap knobs` has no job
            return "read_ahead is for scripts. For a workload, try a larger batch_size"
        for name in situation.settings:
            if name == "workers" or registry.find_knob(name).role.is_backend:
                return f"read_ahead doesn't go with {name}"
        return None if situation.has_loader else "read_ahead needs a DataLoader"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        if not (situation.is_script and situation.has_loader and situation.batch_size == 1):
            return []
        found, part = one_at_a_time(situation)
        return [relieving({cls.name: "on"}, found, part)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(imports=("hotlap",), process=('hotlap.use("read_ahead=on")',))

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        return reading_ahead(loader, self._window) if can_read_ahead(loader) else loader  # type: ignore[arg-type]

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        batched = BatchedCalls(forward, model, self._window, self._tally, self._bound)

        def call(*args: Any, **kwargs: Any) -> Any:
            output = batched(*args, **kwargs)
            self.context.steps_in_a_burst = self._window.size
            return output

        return call

    def check(self) -> str:
        """Replayed calls come from no loader, so it answers none of them. It checks its own."""
        tally = self._tally
        if not tally.compared:
            return ""
        rows = plural(tally.compared, "row")
        return f"{rows} of batches matched single calls (output error {tally.error:.1e})"

    def read_back(self) -> str:
        tally, obstacle = self._tally, self._window.obstacle or self._tally.obstacle
        if not tally.answered:
            return NO_EFFECT + (obstacle or "no DataLoader gave the model one sample at a time")
        size = self._window.size
        return (
            f"answered {tally.answered / tally.calls:.0%} of the calls from batches of up to {size}"
        )

    def _bound(self, outputs: list[torch.Tensor]) -> float:
        context = self.context
        if "approximate" in registry.risks(context.recipe, {}, context.mode):
            return OUTPUT_BOUND  # another order of a sum may round to the next coarse step
        on_gpu = 0.0 if context.device.type == "cpu" else rounding_bound(context.device)
        return max(least_exact_bound(outputs), on_gpu)

    def _give_way(self, reason: str) -> None:
        if self.context.is_real and self._tally.calls:
            self.context.on_fall_back(self.name, f"leaves the samples single: {reason}")


def one_at_a_time(situation: Situation) -> tuple[Bottleneck, float]:
    """And the part of it that batching removes."""
    share, part = situation.recording.phase_share("forward"), _LIKELY_SAVED
    evidence = f"its calls take {share:.0%} of the step"
    if batching := situation.recording.batching:
        size, speedup = batching
        evidence += f"; in a batch of {size} it was {speedup:.1f}× as fast for each sample"
        part = max(0.0, 1 - 1 / speedup)
    message = "The model is called on one sample at a time. Call it on batches."
    return Bottleneck("one-at-a-time", message, evidence, share), part
