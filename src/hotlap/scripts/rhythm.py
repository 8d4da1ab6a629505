"""Noticing the parts of a model that an inference script calls only every few steps.

An encoder that runs once for every 20 calls of its decoder is in one step of 20. Only whole cycles
of 20 steps then give each part its share.
"""

from torch import nn

_LONGEST_CYCLE = 64


class Rhythm:
    def __init__(self) -> None:
        # By module: the step of its latest call, and how long before that the one before was.
        self._latest: dict[int, int] = {}
        self._gaps: dict[int, int] = {}

    @property
    def cycle(self) -> int:
        return max((gap for gap in self._gaps.values() if gap <= _LONGEST_CYCLE), default=1)

    def note(self, module: nn.Module, step: int) -> None:
        if gap := step - self._latest.get(id(module), step):
            self._gaps[id(module)] = gap
        self._latest[id(module)] = step

    def awaits_a_return(self, step: int) -> bool:
        """Whether a module was called in one step only, and may yet be called again."""
        once = (self._latest[key] for key in self._latest.keys() - self._gaps.keys())
        return any(step - latest <= _LONGEST_CYCLE for latest in once)
