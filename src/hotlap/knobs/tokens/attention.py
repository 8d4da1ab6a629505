"""Attention that is written out, run as `scaled_dot_product_attention`."""

from hotlap.deferred.tape import Tally
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.knobs.tokens.deferring import Deferral

_LEAST_SHARE = 0.05


class Attention(Deferral):
    name = "attention"
    summary = "Run attention that is written out as scaled_dot_product_attention"
    choices = ("as-written", "fused")
    why_no_opportunity = "the model spends little or no time in attention that is written out"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        operators = situation.recording.operators.seconds
        products = {each.output[-2:] for each in operators if each.name.endswith("bmm")}
        scores = products & {each.output[-2:] for each in operators if each.name == "_softmax"}
        share = situation.recording.share(
            lambda each: any(len(s) > 2 and s[-2:] in scores for s in (*each.inputs, each.output))
        )
        found = Bottleneck(
            "written-out-attention",
            "Attention is written out, and stores all its scores. By hand, call "
            "scaled_dot_product_attention on all heads at once, with is_causal where that holds.",
            f"the scores take {share:.0%} of the step",
            share,
        )
        suits = share >= _LEAST_SHARE and cls.can_be_handed_back(situation)
        return [relieving({cls.name: "fused"}, found, 0.6)] * suits

    def described(self, tally: Tally) -> str:
        return "attention runs fused" * bool(tally.fused_attentions)
