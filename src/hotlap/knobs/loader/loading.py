"""Knobs on the data loader: batch size, workers, prefetching and copies to the GPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from hotlap.data import copying_ahead
from hotlap.data.loaders.moves import Moves, why_timing_matters
from hotlap.data.sources import StandIns, dropped_samples, reconfigured, with_batch_size
from hotlap.errors import Rejected
from hotlap.knobs.base import NO_EFFECT, Code, Context, Knob
from hotlap.knobs.opportunities import Bottleneck, Opportunity, gain_of, relieving, waiting_for_data
from hotlap.knobs.situation import Situation
from hotlap.recipe import Mode, Value
from hotlap.report.text import plural
from hotlap.results.schema import Risk

# Below this share of the step, even free loading would gain less than can be shown.
_WORTH_HIDING = 0.04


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
        return (
            f"with drop_last, batches of {self.value} leave out {plural(self._lost, 'more sample')}"
        )

    def read_back(self) -> str:
        return f"batches of {self.value}" + (", repeating the example" if self._repeated else "")


class _LoaderSetting(Knob):
    why_no_opportunity = "the step hardly waits for data"

    def settings(self, loader: DataLoader[Any]) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.has_loader else f"{cls.name} needs a DataLoader or a Dataset"

    _changed = False

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not isinstance(loader, DataLoader):
            return loader
        settings = self.settings(loader)
        changed = reconfigured(loader, **settings)
        self._changed |= any(getattr(loader, key) != getattr(changed, key) for key in settings)
        return changed

    def described(self, effect: str) -> str:
        return effect if self._changed else f"{NO_EFFECT}the loader was already set so"


class Workers(_LoaderSetting):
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
            kind = "processes" if self.context.is_script or not moved.persistent_workers else ""
            self._effect = f"{self.value} {kind or 'persistent'}"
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


class Prefetch(_LoaderSetting):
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


class PinMemory(_LoaderSetting):
    name = "pin_memory"
    summary = "Page-locked batches, copied to the GPU without blocking"
    order = 23
    is_for_cuda = True
    turns_off = True

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device != "cuda":
            return "pin_memory needs a CUDA GPU to copy to"
        return super().unavailable(value, situation)

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        return [relieving({cls.name: "on"}, _copying(situation), 0.6)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        if value == "off":
            return Code(loader={"pin_memory": False})
        if situation.is_script:
            return Code(loader={"pin_memory": True})
        copy = f'inputs = inputs.to("{situation.device}", non_blocking=True)'
        return Code(loader={"pin_memory": True}, inputs=(copy,))

    def settings(self, loader: DataLoader[Any]) -> dict[str, Any]:
        self.context.non_blocking = self.value == "on"
        return {"pin_memory": self.value == "on"}

    def read_back(self) -> str:
        if self.value == "on" and not self.context.is_script:
            return "pinned batches and non-blocking copies"
        return self.described("pinned batches" if self.value == "on" else "pageable batches")


class CopyAhead(_LoaderSetting):
    name = "copy_ahead"
    summary = "Copy each batch to the GPU on a stream of its own, while earlier steps compute"
    order = 25  # after the pipeline, which has a collate function of its own
    is_for_cuda = True

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device != "cuda":
            return "copy_ahead needs a CUDA GPU to copy to"
        return super().unavailable(value, situation)

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        return [relieving({cls.name: "on"}, _copying(situation), 0.9)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        advice = (
            "# copy_ahead=on has no short form: copy the next batch on a second CUDA stream,",
            "# and before using it call wait_stream, and record_stream on its tensors.",
        )
        return Code(process=advice, loader={"pin_memory": True})

    def on_process(self) -> None:
        self._used_before = copying_ahead.Copy.used

    def settings(self, loader: DataLoader[Any]) -> dict[str, Any]:
        if not torch.cuda.is_available():  # a script's loader comes before its device is known
            return {}
        return {"pin_memory": True, "collate_fn": copying_ahead.Collating(loader.collate_fn)}

    def read_back(self) -> str:
        if copying_ahead.Copy.used == self._used_before:
            return f"{NO_EFFECT}no tensor went straight from a DataLoader to the GPU"
        return "batches are copied on a stream of their own"


def _copying(situation: Situation) -> Bottleneck:
    share = situation.recording.phase_share("transfer")
    message = "The GPU waits while each batch is copied to it. Copy from pinned memory, and ahead."
    return Bottleneck("slow-transfer", message, f"copies take {share:.0%} of the step", share)
