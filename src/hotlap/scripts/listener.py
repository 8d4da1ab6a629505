"""What the step finder tells whoever holds the loop."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from hotlap.pytorch.calls import Forward
from hotlap.scripts.hand_loops import Made


class Ended(NamedTuple):
    samples: int
    waited: float
    validation_seconds: float
    values: int
    # What may be text in the arguments of each pass's first call.
    texts: list[Any]
    made: Made


class Listener(Protocol):
    """Whoever holds the loop. It may block in `began` and `ended` for as long as it likes."""

    def began(self) -> None:
        """Setting up is over: a model is about to be called for the first step."""

    def ended(self, step: Ended) -> None: ...

    def phase(self, name: str) -> None: ...

    def fetched(self, batch: Any) -> None: ...

    def called(self, module: nn.Module, args: Any, kwargs: Any, call: Forward) -> Any:
        """Returns what `call()` does."""

    def loss(self, loss: torch.Tensor) -> None: ...
