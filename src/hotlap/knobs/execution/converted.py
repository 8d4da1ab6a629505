"""What TorchScript and the engines share: the model is converted at its first call."""

from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import Signature, WrongCall
from hotlap.errors import HotlapError
from hotlap.knobs.base import NEVER_CALLED, Knob
from hotlap.pytorch.calls import Forward, rehearsing


class Converted(Knob):
    order = 60
    is_backend = True

    def convert(self, model: nn.Module, call: Call) -> tuple[Forward, Signature | None]:
        """The converted model, with a signature if it takes and returns flat tensors."""
        raise NotImplementedError

    def admit(self, model: nn.Module, tensors: list[torch.Tensor]) -> None:
        """Raise WrongCall if the flat model would be wrong for these inputs."""

    def described(self) -> str:
        raise NotImplementedError

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        self.converted: Forward | None = None
        self.signature: Signature | None = None
        self._fell_back = ""
        training = self.context.mode == "train"

        def converted_forward(*args: Any, **kwargs: Any) -> Any:
            # Conversion fixes the mode, so validation in a training loop runs the model itself.
            if model.training != training:
                return forward(*args, **kwargs)
            if self.converted is None:
                with rehearsing(model):
                    self.converted, self.signature = self.convert(model, Call(args, kwargs))
            if self.signature is None:
                return self.converted(*args, **kwargs)
            try:
                tensors = self.signature.flatten(args, kwargs)
                self.admit(model, tensors)
            except WrongCall as error:
                self._fell_back = str(error)
                return forward(*args, **kwargs)
            return self.signature.fill_output(self.converted(*tensors))

        return converted_forward

    def read_back(self) -> str:
        if self._fell_back:
            raise HotlapError(f"some calls differ from the first, and ran eager: {self._fell_back}")
        if self.converted is None:
            return NEVER_CALLED
        return self.described()
