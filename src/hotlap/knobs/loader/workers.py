"""The processes that load batches, and how far ahead they load."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from hotlap.data.loaders.moves import Moves, why_timing_matters
from hotlap.errors import Rejected
from hotlap.knobs.base import NO_EFFECT, Code, Context
from hotlap.knobs.loader.setting import LoaderSetting
from hotlap.knobs.opportunities import Opportunity, relieving, waiting_for_data
from hotlap.knobs.situation import Situation
from hotlap.recipe import Mode, Value
from hotlap.report.text import plural
from hotlap.results.schema import Risk

# Below this share of the step, even free loading would gain less than can be shown.
_WORTH_HIDING = 0.04


class Workers(LoaderSetting):
    name = "workers"
    summary = "Processes that load batches"
    choices = ()
    minimum = 0
    order = 21

    def __init__(self, value: Any, context: Context) -> None:
        super().__init__(value, context)
        self._moves = Moves(value, self.say)
        self._effect = ""

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "same distribution"  # each process has its own random draws

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        waiting, present = waiting_for_data(situation), situation.workers
        if waiting.share < _WORTH_HIDING:
            return [Opportunity({cls.name: 0})] if present else []
        counts = {min(situation.cores, most) for most in (2, 4, 8)} | {0, 1}
        # On a CPU whose cores the model fills, loading still has to take turns with it.
        is_crowded = situation.device == "cpu" and situation.threads >= situation.cores
        most = 0.5 if is_crowded else 1.0
        # The present count is kept in, because the user's own workers may not be persistent.
        return [
            relieving({cls.name: count}, waiting, most * max(0.0, 1 - (present + 1) / (count + 1)))
            for count in sorted(counts, reverse=True)
            if count or present
        ]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        advice = situation.advice_for_workers if value else ()
        if situation.is_script:
            return Code(process=advice, loader={"num_workers": value})
        if value:
            advice += (
                "# Persistent workers miss later changes to the data set, such as set_epoch.",
            )
        return Code(
            process=advice, loader={"num_workers": value, "persistent_workers": bool(value)}
        )

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not isinstance(loader, DataLoader):
            return loader
        # A script's loader is made anew for each epoch, so its workers can't be kept.
        moved = self._moves.moved(loader, may_persist=not self.context.is_script)
        if moved is not loader:
            persists = moved.persistent_workers and not self.context.is_script
            self._effect = f"{self.value} persistent" if persists else plural(self.value, "process")
        return moved

    def check(self) -> str:
        if self._moves.problems:
            raise self._moves.problems[0]
        return ""

    def read_back(self) -> str:
        problems = self._moves.problems
        if self._moves.missed_a_change:
            raise problems[0]
        if not self._effect or self._moves.gave_way:
            return NO_EFFECT + (str(problems[0]) if problems else "the loader was already set so")
        effect = self._effect if self.value else "loading in the step"
        return effect + (f", but one loader is left alone: {problems[0]}" if problems else "")


class Prefetch(LoaderSetting):
    name = "prefetch"
    summary = "Batches that each worker loads ahead"
    choices = ()
    order = 22
    _problem = ""

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        idle = None if situation.workers else "prefetch needs loader workers: add workers=N"
        return super().unavailable(value, situation) or idle

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        return [Opportunity({cls.name: 4})] * (waiting_for_data(situation).share >= _WORTH_HIDING)

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(loader={"prefetch_factor": value})

    def settings(self, loader: DataLoader[Any]) -> dict[str, Any]:
        if loader.prefetch_factor not in (None, self.value) and (
            problem := why_timing_matters(loader)
        ):
            self._problem = problem
            self.say(f"leaves a loader alone: {problem}")
            return {}
        return {"prefetch_factor": self.value}

    def check(self) -> str:
        if self._problem:
            raise Rejected(self._problem)
        return ""

    def read_back(self) -> str:
        if self._problem and not self._changed:
            return NO_EFFECT + self._problem
        return self.described(f"{plural(self.value, 'batch')} ahead in each worker")
