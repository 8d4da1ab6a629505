"""Which module ends an inference script's steps, and which are called only every few steps.

An encoder that runs once for every 20 calls of its decoder is in one step of 20. Only whole cycles
of 20 steps then give each part its share.
"""

from collections import Counter

from torch import nn

_LONGEST_CYCLE = 64


class Rhythm:
    def __init__(self) -> None:
        # By module: the step of its latest call, and how long before that the one before was.
        self._latest: dict[int, int] = {}
        self._gaps: dict[int, int] = {}
        self._leader = 0
        self._calls_since_leader: Counter[int] = Counter()

    @property
    def cycle(self) -> int:
        return max((gap for gap in self._gaps.values() if gap <= _LONGEST_CYCLE), default=1)

    def note(self, module: nn.Module, step: int) -> None:
        if gap := step - self._latest.get(id(module), step):
            self._gaps[id(module)] = gap
        self._latest[id(module)] = step

    def ends_a_step(self, module: nn.Module) -> bool:
        """After a call. The first module leads, until another is called twice while it isn't."""
        self._calls_since_leader[id(module)] += 1
        if self._leader not in (0, id(module)) and self._calls_since_leader[id(module)] < 2:
            return False
        self._leader = id(module)
        self._calls_since_leader.clear()
        return True

    def awaits_a_return(self, step: int) -> bool:
        """Whether a module was called in one step only, and may yet be called again."""
        once = (self._latest[key] for key in self._latest.keys() - self._gaps.keys())
        return any(step - latest <= _LONGEST_CYCLE for latest in once)
