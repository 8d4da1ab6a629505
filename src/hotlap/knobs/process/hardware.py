"""Knobs that choose the device, and cuDNN's algorithms on it."""

import torch

from hotlap.knobs.base import NO_EFFECT, Code, Knob, Role
from hotlap.knobs.opportunities import Bottleneck, Opportunity, convolution_share, relieving
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk


class Device(Knob):
    """The runner moves the workload before any hook runs, since other knobs depend on where."""

    name = "device"
    summary = "Where the model runs; for compare, as tune stays on the one given"
    choices = ("cpu", "cuda", "cuda:N", "mps", "xpu")
    order = 0
    why_no_opportunity = ""

    @classmethod
    def parse(cls, value: Value) -> Value:
        return str(devices.parse_device(str(value)))

    @classmethod
    def is_off(cls, value: Value) -> bool:
        return False

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "approximate"  # other kernels, other random numbers, and TF32 in cuDNN

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.is_script:
            return "a script chooses its own device"
        device = torch.device(str(value).removesuffix(":N"))
        return devices.why_absent(device, situation.device_counts)

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(model=(f'model.to("{value}")',))

    def read_back(self) -> str:
        return devices.device_name(self.context.device)


class CudnnAutotune(Knob):
    name = "cudnn_autotune"
    summary = "Let cuDNN time its convolution algorithms for each input shape"
    turns_off = True
    is_for_cuda = True
    role = Role.KERNELS
    fixes_shapes = True

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.device == "cuda" else "cudnn_autotune needs a CUDA GPU"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        share = convolution_share(situation)
        found = Bottleneck(
            "untuned-convolutions",
            "cuDNN guesses at the best algorithm for each convolution. Let it time them instead.",
            f"convolutions take {share:.0%} of the step",
            share,
        )
        return [relieving({cls.name: "on"}, found, 0.15)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(process=(f"torch.backends.cudnn.benchmark = {value == 'on'}",))

    def on_process(self) -> None:
        self._before = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = self.value == "on"

    def read_back(self) -> str:
        if torch.backends.cudnn.benchmark == self._before:
            return f"{NO_EFFECT}it was already {self.value}"
        if not (torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled):
            return f"{NO_EFFECT}cuDNN is not in use"
        return f"cudnn.benchmark is {self.value}"
