"""Telling that a model's call continues its last one by a token, as in a loop written by hand."""

import re
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from hotlap.pytorch.aliases import has_plain_memory
from hotlap.pytorch.tensors import named_items, tensors_in

# The call gets only the new token; or the last input and a token more; or a window that moved on.
CACHED, GROWN, SLID = "cached", "grown", "slid"

_NOT_TOKENS = re.compile(r"mask|pos|type|label|target|len")
_MOST_TOKENS = 2**16
# Shorter windows overlap by chance.
_SHORTEST_WINDOW = 6
# A model whose calls didn't continue each other this often is no longer looked at.
_MOST_MISSES = 16

Rows: TypeAlias = list[tuple[int, ...]]


class Link(NamedTuple):
    # Empty for a call that continues none.
    kind: str
    rows: int
    length: int


@dataclass
class _Call:
    tokens: list[Rows]
    # The whole numbers among its other arguments. Of a tensor, the last.
    positions: list[int]
    kind: str = ""
    # What it was given or returned that may be a cache. Weak, so that logits are freed as usual.
    state: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    has_logits: bool = False


class Follower:
    def __init__(self) -> None:
        self._last: dict[int, _Call] = {}
        self._misses: Counter[int] = Counter()
        self._has_looped: set[int] = set()

    def forget(self) -> None:
        self._last.clear()

    def link(self, module: nn.Module, args: Any, kwargs: Any) -> Link | None:
        """Before a call. None if it has no tokens."""
        key = id(module)
        last = self._last.pop(key, None)
        self._misses[key] += 1
        if self._misses[key] > _MOST_MISSES:
            return None
        with torch._C.DisableTorchFunction():
            if not (tokens := tokens_in(args, kwargs)):
                return None
            given = [*args, *kwargs.values()]
            others = [each for each in given if not any(each is t for t in tokens)]
            call = self._last[key] = _Call(list(map(_rows, tokens)), list(_positions(others)))
        call.state.update({id(each): each for each in _leaves(others) if _is_object(each)})
        is_unproved = isinstance(module, nn.Embedding) and key not in self._has_looped
        link = None
        if last and not (is_unproved and _may_be_positions(call.tokens[0])):
            link = _by_tokens(last, call) or _by_state(last, call, others)
        if link is None:
            return Link("", len(call.tokens[-1]), len(call.tokens[-1][0]))
        call.kind, self._misses[key] = link.kind, 0
        self._has_looped.add(key)
        return link

    def returned(self, module: nn.Module, output: Any) -> bool:
        """After a call: whether it scored a vocabulary that its own tokens are in."""
        if (call := self._last.get(id(module))) is None:
            return False
        call.state.update({id(each): each for each in _leaves(output)})
        largest = min(max(map(max, rows)) for rows in call.tokens)
        call.has_logits = any(
            each.is_floating_point() and not each.is_nested and each.shape[-1:] > (largest,)
            for each in tensors_in(output)
        )
        return call.has_logits

    def carried(self, module: nn.Module, args: Any, kwargs: Any) -> list[Any]:
        """Before `link`: the arguments that the last call was given or returned too."""
        last = self._last.get(id(module))
        return _carried(last, (args, kwargs)) if last else []


def tokens_in(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The arguments that may be tokens, with a decoder's last."""
    names = sorted(kwargs, key=lambda name: "decoder" in name)
    given = [*args, *(kwargs[name] for name in names if not _NOT_TOKENS.search(name))]
    return [each for each in given if _is_whole_numbers(each) and each.ndim in (1, 2)]


def _is_whole_numbers(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in (torch.int64, torch.int32)
        and has_plain_memory(value)
        and 0 < value.numel() <= _MOST_TOKENS
        and not (value.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _rows(tokens: torch.Tensor) -> Rows:
    values = tokens.tolist()
    return list(map(tuple, values)) if tokens.ndim == 2 else [tuple(values)]


def _positions(given: list[Any]) -> Iterator[int]:
    for each in given:
        if type(each) is int:
            yield each
        elif _is_whole_numbers(each) and each.ndim <= 2:
            yield _rows(each)[-1][-1] if each.ndim else int(each)


def _by_tokens(last: _Call, call: _Call) -> Link | None:
    """Tokens before those that grow, such as a translator's source, must stay the same."""
    for old, new in zip(last.tokens, call.tokens, strict=False):
        # Only a loop that is under way can have a window in which all tokens are the same.
        if (is_under_way := last.kind in (GROWN, SLID)) or new != old:
            link = _extension(old, new, is_under_way)
            if not link and len(old[0]) == len(new[0]):  # time may come first
                link = _extension(_columns(old), _columns(new), is_under_way)
            if link or new != old:
                return link
    return None


def _extension(old: Rows, new: Rows, is_under_way: bool) -> Link | None:
    """Beams may change places."""
    length, growth = len(new[0]), len(new[0]) - len(old[0])
    may_slide = len(new) == len(old) and length >= (2 if is_under_way else _SHORTEST_WINDOW)
    if not (growth == 1 or (growth == 0 and may_slide)):
        return None
    kept = {row[1 - growth :] for row in old}
    if all(row[:-1] in kept for row in new):
        return Link(GROWN if growth else SLID, len(new), length)
    return None


def _columns(rows: Rows) -> Rows:
    return list(zip(*rows, strict=True))


def _by_state(last: _Call, call: _Call, others: list[Any]) -> Link | None:
    """One token for each row, with the last call's cache or at the position after it."""
    old, new = last.tokens[0], call.tokens[0]
    if len(new[0]) > 1:  # the first may be a translator's source
        old, new = last.tokens[-1], call.tokens[-1]
    has_same_rows = len(new) == len(old) or (len(new), len(old[0])) == (1, 1)
    if not (last.has_logits and len(new[0]) == 1 and has_same_rows):
        return None
    before = [*last.positions, *(rows[-1][-1] for rows in last.tokens[1:])]
    now = [*call.positions, *(rows[-1][-1] for rows in call.tokens[1:])]
    has_moved_on = any(b - a in (1, len(old[0])) for a, b in zip(before, now, strict=False))
    return Link(CACHED, len(new), 1) if has_moved_on or _carried(last, others) else None


def _carried(last: _Call, given: Any) -> list[Any]:
    return [each for each in _leaves(given) if last.state.get(id(each)) is each]


def _may_be_positions(rows: Rows) -> bool:
    """Positions and token types also grow by one when a longer text follows."""
    return {after - before for before, after in pairwise(rows[0])} in ({0}, {1})


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list):
        for item in tree:
            yield from _leaves(item)
    elif isinstance(tree, torch.Tensor):
        yield tree
    elif (fields := named_items(tree)) is not None:
        yield from _leaves(list(fields.values()))
    elif _is_object(tree):
        yield tree


def _is_object(value: Any) -> bool:
    return hasattr(value, "__weakref__") and not isinstance(value, torch.Tensor)
