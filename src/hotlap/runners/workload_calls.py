"""How a workload's model is called on a batch, for steps, scoring and calibration alike."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hotlap.data import batches
from hotlap.knobs.base import Context
from hotlap.machine import devices
from hotlap.recipe import Mode
from hotlap.runners.blame import note_place
from hotlap.runners.objective import default_loss
from hotlap.runners.stepper import Stepper
from hotlap.workload import Workload


class WorkloadCalls(Stepper):
    context: Context

    def __init__(self, workload: Workload, mode: Mode) -> None:
        super().__init__()
        self.workload, self.model, self.mode = workload, workload.model, mode
        self.device = devices.device_of(self.model)
        self.count_samples: Callable[[Any], int] = batches.count_samples
        self._skips_labels = mode == "infer" and not requires(self.model.forward, batches.LABELS)

    def transfer(self, batch: Any) -> Any:
        if self.device.type == "cpu" and "cuda" not in self.situation.device_counts:
            return batch
        # A non-blocking copy to the CPU could be read before it has arrived.
        non_blocking = self.context.non_blocking and self.device.type != "cpu"
        return batches.to_device(batch, self.device, non_blocking)

    def forward(self, batch: Any) -> tuple[Any, Any]:
        """The model's output for a batch that is on the device, and the batch's target."""
        call, target = batches.split(batch)
        if self._skips_labels:
            call.kwargs.pop(batches.LABELS, None)
        try:
            return self.model(*call.args, **call.kwargs), target
        except Exception as error:
            note_place(error, self.workload)
            raise

    def infer(self, batch: Any) -> Any:
        step = self.workload.step
        return step(self.model, batch) if step else self.forward(batch)[0]

    def loss(self, batch: Any) -> torch.Tensor:
        if self.workload.step:
            return self.workload.step(self.model, batch)
        output, target = self.forward(batch)
        try:
            return (self.workload.loss or default_loss)(output, target)
        except Exception as error:
            part = "the loss" if self.workload.loss else "the default loss, cross-entropy"
            note_place(error, self.workload, part, (output, target))
            raise


def requires(function: Any, name: str) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get(name)
    except (TypeError, ValueError):
        return False
    return parameter is not None and parameter.default is parameter.empty
