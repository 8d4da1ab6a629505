"""Timestamps on a device's own timeline, so that work is charged to whoever queued it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotlap.machine import devices


class Timer:
    """The host's clock, for a device that has finished its work when the call returns."""

    # Whether a handful of stamps a step is too little to change the step's time.
    is_free = True

    def __init__(self) -> None:
        self.stamp: Callable[[], Any] = time.perf_counter

    def seconds(self, stamps: Sequence[Any]) -> Sequence[float]:
        """The stamps as times, from any origin."""
        return stamps


class EventTimer(Timer):
    """CUDA events, which wait for nothing until they are read."""

    is_free = False

    def __init__(self, device: torch.device) -> None:
        def stamp() -> torch.cuda.Event:
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(device))
            return event

        self.stamp, self._device = stamp, device

    def seconds(self, stamps: Sequence[Any]) -> Sequence[float]:
        devices.synchronize(self._device)
        return [stamps[0].elapsed_time(event) / 1000 for event in stamps]


class WaitingTimer(Timer):
    """For other devices: wait for the queued work at every stamp."""

    is_free = False

    def __init__(self, device: torch.device) -> None:
        def stamp() -> float:
            devices.synchronize(device)
            return time.perf_counter()

        self.stamp = stamp


def timer_for(device: torch.device) -> Timer:
    if device.type == "cpu":
        return Timer()
    return EventTimer(device) if device.type == "cuda" else WaitingTimer(device)
