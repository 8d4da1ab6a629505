"""Knobs that trade precision for speed: automatic mixed precision and TF32."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotlap.data.batches import Call
from hotlap.knobs.base import NEVER_CALLED, NO_EFFECT, Code, Knob, Role
from hotlap.knobs.opportunities import Opportunity, full_precision, relieving
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.machine.flags import TorchFlags
from hotlap.pytorch.calls import Forward, rehearsing
from hotlap.pytorch.tensors import map_tensors, tensors_in
from hotlap.recipe import Mode, Value
from hotlap.results.schema import Risk

NOTHING_TO_SKIP = "fp16 must skip updates that overflow, and the script has no optimizer to skip"
NO_CLOSURE_SCALING = "fp16 needs a GradScaler, which can't run LBFGS's closure"


class Amp(Knob):
    name = "amp"
    summary = "Autocast the forward pass; fp16 trains with a GradScaler"
    choices = ("off", "bf16", "fp16")
    order = 80
    why_no_opportunity = "this hardware only emulates bf16 and fp16"
    role = Role.KERNELS

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "approximate"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if value != "fp16":
            return None
        if situation.is_script and situation.mode == "train" and situation.optimizer == "NoneType":
            return NOTHING_TO_SKIP
        return NO_CLOSURE_SCALING if situation.optimizer == "LBFGS" else None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        products, measured = full_precision(situation), situation.recording.operators.half_speedups
        native = [name for name in devices.HALF_DTYPES if situation.is_native(name)]
        # Other products gain less than the heaviest, and fp16 is no faster than bf16.
        found = [
            relieving({cls.name: name}, products, 0.8 * (1 - 1 / max(measured.get(name, 2.0), 1)))
            for name in native[:1]
        ]
        return found + [Opportunity({cls.name: name}) for name in native[1:]]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        dtype = devices.HALF_DTYPES[str(value)]
        return Code(
            around_forward=f'torch.autocast("{situation.device}", dtype={dtype})',
            scaled=value == "fp16" and situation.mode == "train",
        )

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self.value == "fp16" and not self.context.is_script:  # its optimizers share one
            self.context.scaler = torch.amp.GradScaler(self.context.device.type)

    def on_process(self) -> None:
        self._dtype, self._seen_low = devices.HALF_DTYPES[self.value], False
        self._example: tuple[nn.Module, Call] | None = None

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        def widened(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dtype != self._dtype:
                return tensor
            self._seen_low = True
            return tensor.float()

        def autocast_forward(*args: Any, **kwargs: Any) -> Any:
            if not self.context.may_autocast():
                return forward(*args, **kwargs)
            self._example = self._example or (model, Call(args, kwargs))
            with self._autocast():
                # Back to fp32, which the loss and the caller expect.
                return map_tensors(widened, forward(*args, **kwargs))

        return autocast_forward

    def read_back(self) -> str:
        if self._example is None:
            return NEVER_CALLED
        if not self._seen_low:
            model, call = self._example
            with torch.no_grad(), rehearsing(model), self._autocast(), _Dtypes() as dtypes:
                model(*call.args, **call.kwargs)
            if self._dtype not in dtypes.seen:
                return f"{NO_EFFECT}no operator ran in {self.value}"
            self._seen_low = True
        native = self.value in devices.native_precisions(self.context.device)
        return f"ran in {self.value}" + ("" if native else ", which this hardware emulates")

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.context.device.type, self._dtype)


class _Dtypes(TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen.update(tensor.dtype for tensor in tensors_in(result))
        return result


class Tf32(Knob):
    name = "tf32"
    summary = "TensorFloat-32 for fp32 matrix products and convolutions"
    turns_off = True
    is_for_cuda = True
    role = Role.KERNELS

    @classmethod
    def risk(cls, value: Value, mode: Mode) -> Risk:
        return "approximate"

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.is_native("tf32") else "tf32 needs a CUDA GPU, Ampere or newer"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        return [relieving({cls.name: "on"}, full_precision(situation), 0.3)]

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        if value == "on":
            flags = ("torch.backends.cuda.matmul.allow_tf32", "torch.backends.cudnn.allow_tf32")
            return Code(process=tuple(f"{flag} = True" for flag in flags))
        return Code(
            process=(
                'torch.set_float32_matmul_precision("highest")',
                "torch.backends.cudnn.allow_tf32 = False",
                'torch.backends.cudnn.fp32_precision = "ieee"',
            )
        )

    def on_process(self) -> None:
        self._before = TorchFlags.current()
        # `allow_tf32` alone can contradict a script's own set_float32_matmul_precision, after
        # which the getter raises, in Inductor and in Lightning too.
        if self.value == "off":
            torch.set_float32_matmul_precision("highest")
            # `allow_tf32 = False` only makes convolutions and RNNs inherit, perhaps TF32.
            torch.backends.cudnn.fp32_precision = "ieee"
        elif self._before.matmul_precision != "tf32":
            torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = self.value == "on"

    def read_back(self) -> str:
        if self.context.device.type != "cuda":
            return f"{NO_EFFECT}the model is not on a CUDA GPU"
        now = TorchFlags.current()
        was = self._before
        before = (was.matmul_precision, was.conv_precision, was.rnn_precision)
        if all((precision == "tf32") == (self.value == "on") for precision in before):
            return f"{NO_EFFECT}it was already {self.value}"
        return f"matrix products: {now.matmul_precision}; convolutions: {now.conv_precision}"
