"""Copying batches to the GPU: from pinned memory, and ahead of the step."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from hotlap.data import copying_ahead
from hotlap.knobs.base import NO_EFFECT, Code
from hotlap.knobs.loader.setting import LoaderSetting
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value


class _Copying(LoaderSetting):
    is_for_cuda = True

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device != "cuda":
            return f"{cls.name} needs a CUDA GPU to copy to"
        return super().unavailable(value, situation)


class PinMemory(_Copying):
    name = "pin_memory"
    summary = "Page-locked batches, copied to the GPU without blocking"
    order = 23
    turns_off = True

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        return [relieving({cls.name: "on"}, _slow_transfer(situation), 0.6)]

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


class CopyAhead(_Copying):
    name = "copy_ahead"
    summary = "Copy each batch to the GPU on a stream of its own, while earlier steps compute"
    order = 25  # after the pipeline, which has a collate function of its own

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        return [relieving({cls.name: "on"}, _slow_transfer(situation), 0.9)]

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


def _slow_transfer(situation: Situation) -> Bottleneck:
    share = situation.recording.phase_share("transfer")
    message = "The GPU waits while each batch is copied to it. Copy from pinned memory, and ahead."
    return Bottleneck("slow-transfer", message, f"copies take {share:.0%} of the step", share)
