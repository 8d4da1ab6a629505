"""The number of samples in a step."""

from collections.abc import Iterable
from typing import Any

from hotlap.data.sources import StandIns, dropped_samples, with_batch_size
from hotlap.errors import Rejected
from hotlap.knobs.base import Code, Knob
from hotlap.knobs.opportunities import Opportunity, gain_of
from hotlap.knobs.situation import Situation
from hotlap.recipe import Mode, Value
from hotlap.report.text import plural
from hotlap.results.schema import Risk


class BatchSize(Knob):
    name = "batch_size"
    summary = "Samples in a step; tune changes it only with --allow batch_size"
    choices = ()
    order = 20

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "model-changing" if mode == "train" else "exact"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return "a script chooses its own batch size" if situation.is_script else None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        size = situation.batch_size
        sizes = [size * 2, size * 4, size // 2, *([size * 16] if size < 16 else [])]
        # What a step costs whatever its size is shared among more samples, or fewer.
        fixed = situation.recording.call_share + situation.recording.phase_share("optimizer")
        return [
            Opportunity({cls.name: other}, gain_of(fixed * (1 - size / other)), changes_job=True)
            for other in sizes
            if other >= 1
        ]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(loader={"batch_size": value})

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        self._repeated = isinstance(loader, StandIns)
        resized = with_batch_size(loader, self.value)
        self._lost = dropped_samples(resized) - dropped_samples(loader)
        if self._lost > 0 and self.context.mode == "infer":
            self.context.on_fall_back(self.name, f"loses samples: {self._loss()}")
        return resized

    def check(self) -> str:
        if self._lost > 0 and self.context.mode == "infer":
            raise Rejected(self._loss())
        return ""

    def _loss(self) -> str:
        lost = plural(self._lost, "more sample")
        return f"with drop_last, batches of {self.value} leave out {lost}"

    def read_back(self) -> str:
        return f"batches of {self.value}" + (", repeating the example" if self._repeated else "")
