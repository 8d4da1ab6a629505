"""Running a batch in pieces. The engine carries it out."""

from typing import ClassVar

from hotlap.knobs.base import Code, Knob, Role
from hotlap.knobs.opportunities import Opportunity
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value


class _Splitting(Knob):
    choices = ()
    modes = ("infer",)
    order = 62
    needs: ClassVar = {"engine": "onnxruntime"}
    role = Role.SERVING

    @classmethod
    def why_untried(cls, situation: Situation) -> str:
        too_few = f"a batch of {situation.batch_size} is too small to divide"
        return cls.unavailable(1, situation) or too_few

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.device == "cpu" else f"{cls.name} is for engines on the CPU"

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code()  # the engine's lines have it


class Streams(_Splitting):
    name = "streams"
    summary = "Share a batch's samples among the engine's threads, instead of each operator"

    @classmethod
    def why_untried(cls, situation: Situation) -> str:
        if situation.device == "cpu" and min(situation.threads, situation.cores) == 1:
            lacking = "core" if situation.cores == 1 else "thread"
            return f"it shares a batch among several {lacking}s, and the job has only one"
        return super().why_untried(situation)

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        most = min(situation.threads, situation.cores, situation.batch_size)
        counts = [count for count in dict.fromkeys((most, most // 2, most // 4)) if count > 1]
        return [
            Opportunity({cls.name: count}, 1.15) for count in counts if situation.device == "cpu"
        ]


class Split(_Splitting):
    name = "split"
    summary = "Run at most this many samples at a time, so that they stay in the cache"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        sizes = dict.fromkeys(max(1, situation.batch_size // share) for share in (8, 64))
        is_useful = situation.device == "cpu" and situation.batch_size >= 4
        gains = zip(sizes, (1.1, 1.02), strict=False)
        return [Opportunity({cls.name: size}, gain) for size, gain in gains if is_useful]
