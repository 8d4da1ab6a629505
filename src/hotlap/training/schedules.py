"""Learning-rate schedules: the share of the full rate, given the share of training that is done."""

import math
from collections.abc import Callable

_WARM_UP = 0.2


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _one_cycle(done: float) -> float:
    if done < _WARM_UP:
        return 0.04 + 0.96 * done / _WARM_UP
    return _cosine((done - _WARM_UP) / (1 - _WARM_UP))


SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": _cosine,
    "onecycle": _one_cycle,
    "step": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
}
