"""The operators of one call's frozen part, kept so that they can still be run if need be."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hotlap.frozen.layout import elements, storage_of

Arguments = tuple[list[Any], dict[str, Any]]

_ORDER = itertools.count()


@dataclass(eq=False)
class Source:
    """A tensor that enters the frozen part, as a digest for each sample."""

    digests: list[bytes]
    has_new_samples: bool = False


class View(NamedTuple):
    node: "Node"
    result: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@dataclass(eq=False)
class Node:
    operator: Any
    # Without its tensors, so that it keeps no activation alive.
    arguments: Arguments
    operands: list[View | torch.Tensor]
    is_in_place: bool
    # Equal for two nodes that are the same function of their sources, weights included.
    formula: bytes
    sources: tuple[Source, ...]
    # Multiplications for each sample, along the costliest way to it.
    work: int
    order: int = field(default_factory=lambda: next(_ORDER))

    def sample_keys(self) -> list[bytes]:
        each_source = (source.digests for source in self.sources)
        return [b"".join((self.formula, *own)) for own in zip(*each_source, strict=True)]

    def parents(self) -> list["Node"]:
        return [operand.node for operand in self.operands if isinstance(operand, View)]


def without_tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    """With `...` in the place of each."""

    def emptied(value: Any) -> Any:
        if type(value) is list or type(value) is tuple:
            return [... if isinstance(item, torch.Tensor) else item for item in value]
        return ... if isinstance(value, torch.Tensor) else value

    return [emptied(each) for each in args], {name: emptied(v) for name, v in kwargs.items()}


def _with_tensors(arguments: Arguments, tensors: Iterator[torch.Tensor]) -> Arguments:
    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return [filled(item) for item in value]
        return next(tensors) if value is ... else value

    return filled(arguments[0]), {name: filled(value) for name, value in arguments[1].items()}


def evaluate(wanted: Iterable[Node]) -> dict[Node, list[Any]]:
    """The whole storage of each of their results, computed in memory of its own."""
    waiting = list(wanted)
    uses, needed = Counter(waiting), set(waiting)
    waiting = list(needed)
    while waiting:
        for parent in waiting.pop().parents():
            uses[parent] += 1
            if parent not in needed:
                needed.add(parent)
                waiting.append(parent)
    values: dict[Node, list[Any]] = {}
    for node in sorted(needed, key=lambda node: node.order):
        tensors = []
        for place, operand in enumerate(node.operands):
            if not isinstance(operand, View):
                tensors.append(operand)
                continue
            whole = values[operand.node][operand.result]
            if node.is_in_place and place == 0 and uses[operand.node] > 1:
                whole = whole.clone()
            tensors.append(whole.as_strided(operand.shape, operand.strides, operand.offset))
        args, kwargs = _with_tensors(node.arguments, iter(tensors))
        returned = node.operator(*args, **kwargs)
        results = returned if isinstance(returned, tuple) else (returned,)
        values[node] = [t if t is None else elements(storage_of(t), t.dtype) for t in results]
        for parent in node.parents():
            uses[parent] -= 1
            if not uses[parent]:
                del values[parent]
    return values
