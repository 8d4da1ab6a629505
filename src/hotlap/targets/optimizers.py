"""The optimizer that options ask for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from hotlap.targets.spec import TargetSpec
from hotlap.workload import Workload

_MAKERS: dict[str, Callable[..., Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}


def set_optimizer(workload: Workload, spec: TargetSpec) -> None:
    """`--optimizer` replaces the workload's own; the other options adjust whichever is used."""
    options = {"lr": spec.lr, "weight_decay": spec.weight_decay}
    settings = {name: value for name, value in options.items() if value is not None}
    optimizer = _MAKERS[spec.optimizer] if spec.optimizer else workload.optimizer
    if isinstance(optimizer, Optimizer):
        _adjust(optimizer, settings)
    elif spec.optimizer or settings:
        workload.optimizer = _Adjusted(optimizer or torch.optim.Adam, settings)


@dataclass
class _Adjusted:
    make: Callable[..., Optimizer]
    settings: dict[str, float]

    def __call__(self, parameters: Iterable[Any]) -> Optimizer:
        return _adjust(self.make(parameters), self.settings)


def _adjust(optimizer: Optimizer, settings: dict[str, float]) -> Optimizer:
    for group in optimizer.param_groups:
        group.update(settings)
    return optimizer
