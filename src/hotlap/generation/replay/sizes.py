"""Whole numbers that change from step to step, such as the length of the cache.

The model's code gets these in place of a tensor's sizes. Arithmetic on them goes into the program.
So does each decision that is taken on them, as a condition that every replay must meet.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from hotlap.generation.replay.program import Program

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OTHER_ARITHMETIC = ("truediv", "pow", "and", "or", "xor", "lshift", "rshift")


class Size(torch.SymInt):
    """PyTorch's functions accept a SymInt wherever they accept an int."""

    def __init__(self, program: Program, name: str, value: int) -> None:
        self.program, self.name, self.value = program, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """For `isinstance`. A real subclass of int would give its value away unnoticed."""
        return int

    def fixed(self) -> int:
        self.program.require(f"{self.name} == {self.value}")
        return self.value

    def __int__(self) -> int:
        return self.fixed()

    def __index__(self) -> int:
        return self.fixed()

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __neg__(self) -> Any:
        return 0 - self


def _operation(name: str, is_reflected: bool) -> Callable[[Size, Any], Any]:
    apply, sign = getattr(operator, f"__{name}__"), (_ARITHMETIC | _COMPARISONS).get(name)

    def method(size: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        order, program = -1 if is_reflected else 1, size.program
        if not (sign and isinstance(other, int)):
            if name in ("eq", "ne") and (other is None or isinstance(other, str | tuple | list)):
                return NotImplemented
            return apply(*(size.fixed(), other)[::order])
        text, value = (other.name, other.value) if type(other) is Size else (f"({other:d})", other)
        result = apply(*(size.value, value)[::order])
        expression = f" {sign} ".join((size.name, text)[::order])
        if name in _ARITHMETIC:
            return Size(program, program.number(expression), result)
        program.require(expression if result else f"not {expression}")
        return result

    return method


for _name in (*_ARITHMETIC, *_OTHER_ARITHMETIC, *_COMPARISONS):
    setattr(Size, f"__{_name}__", _operation(_name, is_reflected=False))
    if _name not in _COMPARISONS:
        setattr(Size, f"__r{_name}__", _operation(_name, is_reflected=True))
