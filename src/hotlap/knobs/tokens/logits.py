"""Computing a language model's output layer only where it is read."""

import math

from hotlap.deferred.kernels import LOGITS_IN_A_CHUNK
from hotlap.deferred.tape import WIDE, Tally
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.recording import Operator
from hotlap.knobs.situation import Situation
from hotlap.knobs.tokens.deferring import Deferral

_LEAST_UNLABELLED = 0.1
# Of the time on logits: what holding few at a time saves, and a guess at what inference leaves.
_SAVED_BY_CHUNKS, _UNREAD_IN_INFERENCE = 0.1, 0.5


class Logits(Deferral):
    name = "logits"
    summary = "Compute the output layer only where a label or the caller needs it"
    choices = ("all", "needed", "chunked")
    why_no_opportunity = "no wide output layer has logits that go unread"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        operators = situation.recording.operators
        layers = [sizes for each in operators.seconds if (sizes := _sizes_if_wide(each))]
        if not (layers and cls.can_be_handed_back(situation)):
            return []
        rows, _, words = max(layers, key=math.prod)
        share = situation.recording.share(
            lambda each: any(
                _is_logits(shape, rows, words) for shape in (*each.inputs, each.output)
            )
        )
        evidence = f"{rows:,} × {words:,} logits take {share:.0%} of the step"
        counts = [count for loss, count in operators.labelled.items() if words in loss.inputs[0]]
        if not counts:
            found = Bottleneck(
                "unread-logits",
                "The output layer runs at every position. If only some are read, such as the "
                "last, apply it to those alone.",
                evidence,
                share,
            )
            is_likely = situation.mode == "infer" and rows > situation.batch_size
            return [relieving({cls.name: "needed"}, found, _UNREAD_IN_INFERENCE)] * is_likely
        unlabelled, is_large = 1 - max(counts) / rows, max(counts) * words > LOGITS_IN_A_CHUNK
        found = Bottleneck(
            "unread-logits",
            f"{unlabelled:.0%} of the logits have no label. By hand, apply the output layer only "
            "at the labelled positions, and to a chunk of them at a time.",
            evidence,
            share,
        )
        if is_large:
            part = unlabelled + (1 - unlabelled) * _SAVED_BY_CHUNKS
            return [relieving({cls.name: "chunked"}, found, part)]
        is_wasteful = unlabelled >= _LEAST_UNLABELLED
        return [relieving({cls.name: "needed"}, found, unlabelled)] * is_wasteful

    def described(self, tally: Tally) -> str:
        if tally.done_logits >= tally.written_logits and not tally.chunked_losses:
            return ""
        computed = f"computed {tally.done_logits / tally.written_logits:.0%} of the logits"
        return computed + ", in chunks" * bool(tally.chunked_losses)


def _sizes_if_wide(operator: Operator) -> tuple[int, int, int] | None:
    if operator.name not in ("mm", "addmm"):
        return None
    (rows, inner), (_, columns) = operator.inputs[-2:]
    return (rows, inner, columns) if columns >= WIDE * inner else None


def _is_logits(shape: tuple[int, ...], rows: int, words: int) -> bool:
    """A shifted copy has a position less in each sample."""
    return words in shape and rows / 2 < math.prod(shape) / words <= rows
