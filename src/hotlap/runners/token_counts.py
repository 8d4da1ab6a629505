"""Counting the real tokens of a block of steps, without any work on tensors inside them."""

from typing import Any

from hotlap.data.tokens import real_positions

# Each batch from a loader's worker holds files open, so a long block is judged by its first steps.
_MOST_STEPS = 32


class TokenCounts:
    """Keeps the inputs of steps while the clock runs, and reads them once it has stopped."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._steps = self._samples = 0

    def note(self, inputs: list[Any], samples: int) -> None:
        """A step, with what `possible_text` kept of its batch or of each of its calls."""
        if self._steps < _MOST_STEPS:
            self._inputs += filter(None, inputs)
            self._steps += 1
            self._samples += samples

    def totals(self, samples: int) -> tuple[int, int]:
        """The real tokens and all the positions, in a block with this many samples."""
        found = [real for real in map(real_positions, self._inputs) if real is not None]
        scale = samples / max(self._samples, 1)
        tokens, positions = sum(int(real.sum()) for real in found), sum(r.numel() for r in found)
        return round(tokens * scale), round(positions * scale)
