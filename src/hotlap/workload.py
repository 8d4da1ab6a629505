"""What the user runs: a model and its data."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hotlap.data.sources import Replayable, is_dataset
from hotlap.errors import BadInput, is_users_file


@dataclass(frozen=True)
class Origin:
    """How a workload is named in results."""

    target: str
    data: str = "the workload's own data"
    generated_data: bool = False
    # Where the input shape came from an option, a shape error is bad input, not the user's bug.
    shape_option: str | None = None
    classes: Sequence[str] = ()
    arguments: Sequence[str] = ()  # a script's own


@dataclass(eq=False, repr=False)
class Workload:
    """A model and data, with the loss, optimizer and metric where they matter.

    Args:
        model: Any `nn.Module`.
        data: A DataLoader, a Dataset, a list or other iterable of batches, or one batch. A batch
            is `(inputs, target)`, a bare tensor, or a dict of keyword arguments.
        loss: `loss(output, target)`. By default the output's own `.loss`, else cross-entropy.
        optimizer: An instance, or a function of the parameters. By default Adam.
        val_data: Held-out data in any form that `data` takes, for checking accuracy.
        metric: `metric(output, target)`, giving the batch's mean or one value per sample.
            By default accuracy, where the targets are classes.
        step: `step(model, batch)`, giving the loss, for models that are called in other ways.
    """

    model: nn.Module
    data: Any
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None
    val_data: Any = None
    metric: Callable[[Any, Any], Any] | None = None
    step: Callable[[Any, Any], torch.Tensor] | None = None
    _origin: Origin = field(init=False)
    # The user's line that made it, for errors whose traceback has none of theirs.
    _made_at: str = field(init=False, default="")

    def __post_init__(self) -> None:
        for name in ("model", "data", "loss", "val_data", "metric", "step"):
            _refuse_class(name, getattr(self, name))
        if not isinstance(self.model, nn.Module):
            raise BadInput(f"model must be a torch.nn.Module, not {type(self.model).__name__}")
        for name in ("loss", "optimizer", "metric", "step"):
            given = getattr(self, name)
            is_instance = name == "optimizer" and isinstance(given, torch.optim.Optimizer)
            if not (given is None or callable(given) or is_instance):
                raise BadInput(f"{name} must be a function, not {type(given).__name__}")
        self.data = _checked("data", self.data)
        if self.val_data is not None:
            self.val_data = _checked("val_data", self.val_data)
        self._origin, self._made_at = Origin(type(self.model).__name__), _callers_line()

    def __repr__(self) -> str:
        return f"Workload({self._origin.target})"


def _refuse_class(name: str, given: Any) -> None:
    if not isinstance(given, type):
        return
    if name.endswith("data") or any("__call__" in vars(each) for each in given.__mro__):
        kind = given.__name__
        raise BadInput(f"{name} is the class {kind}. Give an instance of it: {name}={kind}(...)")


def _callers_line() -> str:
    """Of whoever called `Workload(...)`, unless that was hotlap."""
    frame = inspect.currentframe()
    for _ in ("_callers_line", "__post_init__", "__init__"):
        frame = frame and frame.f_back
    if frame and is_users_file(frame.f_code.co_filename):
        return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    return ""


def _checked(name: str, data: Any) -> Any:
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or is_dataset(data)):
        raise BadInput(
            f"{name} must be a DataLoader, a Dataset, an iterable of batches or one batch, "
            f"not {type(data).__name__}"
        )
    return Replayable(data) if isinstance(data, Iterator) and not is_dataset(data) else data


def move_to(workload: Workload, device: torch.device) -> None:
    """Move the model, with the state of its loss and optimizer."""
    workload.model.to(device)
    if isinstance(workload.loss, nn.Module):
        workload.loss.to(device)
    if isinstance(workload.optimizer, torch.optim.Optimizer) and workload.optimizer.state:
        # Loading puts each piece of state where its parameter is.
        workload.optimizer.load_state_dict(workload.optimizer.state_dict())
