"""Leaving out the work on padding."""

from typing import Any

from torch import nn

from hotlap.data.tokens import real_positions
from hotlap.deferred.tape import Tally
from hotlap.knobs.opportunities import Bottleneck, Opportunity, gain_of, relieving
from hotlap.knobs.situation import Situation
from hotlap.knobs.tokens.deferring import Deferral
from hotlap.pytorch.calls import Forward
from hotlap.recipe import Value

_LEAST_PADDING = 0.1
# Of the time on padding, the part that each way is expected to save. It only orders the trials.
_SAVED = {"pack": 0.95, "group": 0.75, "trim": 0.4}
_LEAST_SAVED = 0.02


class Padding(Deferral):
    name = "padding"
    summary = "Leave out padding: trim each batch, group it by length, or pack its tokens"
    choices = ("off", "trim", "group", "pack")
    order = Deferral.order + 1
    why_no_opportunity = "the batches have no padding to speak of"

    @classmethod
    def defers(cls, value: Value) -> bool:
        return value == "pack"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        recording, step = situation.recording, situation.recording.step
        if not (step and step.tokens and step.positions):
            return []
        if (padding := 1 - step.tokens / step.positions) < _LEAST_PADDING:
            return []
        share = padding * (recording.phase_share("forward", "backward") - recording.call_share)
        found = Bottleneck(
            "padding",
            f"{padding:.0%} of the tokens are padding: about {gain_of(share):.2g}× to gain. By "
            "hand, pad each batch only to its longest text, and batch texts of like length.",
            f"a step has {step.tokens:,.0f} real tokens in {step.positions:,.0f} positions",
            share,
        )
        ways = ["group" if situation.mode == "infer" else "trim"]
        ways += ["pack"] * cls.can_be_handed_back(situation)
        return [relieving({cls.name: way}, found, _SAVED[way]) for way in ways]

    def calls(self, forward: Forward, model: nn.Module, setup: Any) -> Any:
        from hotlap.deferred.trimming.calls import TrimmedCalls

        if self.value == "pack":
            return super().calls(forward, model, setup)
        return TrimmedCalls(forward, model, setup, real_positions, groups=self.value == "group")

    def described(self, tally: Tally) -> str:
        if tally.done_work >= (1 - _LEAST_SAVED) * tally.written_work:
            return ""
        what = "the linear layers' work" if self.value == "pack" else "the positions"
        saved = f"left out {1 - tally.done_work / tally.written_work:.0%} of {what}"
        return "; ".join(filter(None, [saved, tally.obstacle]))
