"""Which phase a script's loop is in, and how long its step has spent waiting and validating."""

import time
from collections.abc import Callable

from hotlap.knobs.base import Context
from hotlap.machine import devices
from hotlap.runners.stepper import VALIDATION


class PhaseClock:
    """While the script validates, that is its phase, whichever other is entered."""

    def __init__(self, context: Context, on_phase: Callable[[str], None]) -> None:
        self._context, self._on_phase = context, on_phase
        self.phase = "other"
        self.waited = self.validation_seconds = 0.0
        self._validating_since: float | None = None

    @property
    def is_validating(self) -> bool:
        return self._validating_since is not None

    def enter(self, phase: str) -> None:
        phase = phase if self._validating_since is None else VALIDATION
        if phase != self.phase:
            self.phase = phase
            self._on_phase(phase)

    def set_validating(self, validating: bool) -> None:
        if validating == (self._validating_since is not None):
            return
        devices.synchronize(self._context.device)
        if self._validating_since is not None:
            self.validation_seconds += time.perf_counter() - self._validating_since
        self._validating_since = time.perf_counter() if validating else None
        self.enter("other")

    def forget_validation(self) -> None:
        """One that comes before the first step is a part of setting up."""
        self._validating_since = None

    def note_wait(self, seconds: float) -> None:
        if self._validating_since is None:
            self.waited += seconds

    def begin_step(self) -> None:
        self.waited = self.validation_seconds = 0.0
