"""What a loop leaves open: which dimension is the batch, and what a call without gradients is for.

Every variant must read the loop alike, so the guesses rest on the source, on the model's layers and
on its arguments. None rests on what runs inside the model, which a recipe changes.
"""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any

from torch import nn

from hotlap.data.batches import count_samples
from hotlap.pytorch.places import Place, callers, is_users_file
from hotlap.pytorch.tensors import tensors_in
from hotlap.scripts.source import CannotEdit, Source

_VALIDATION_WORDS = re.compile(
    r"(?<![a-z])(test(ing)?|val|valid(at(e|ion))?|eval(uat(e|ion))?|h[eo]ld_?out|acc(uracy)?)"
    r"(set|loader)?(?![a-z])",
    re.IGNORECASE,
)
_TRANSPOSING = {"transpose", "permute", "t", "T", "swapaxes", "movedim", "rearrange"}


class Guesses:
    """The arguments are the user's answers, which leave nothing to guess."""

    def __init__(self, batch_dim: int | None = None, no_grad_calls: str | None = None) -> None:
        self._given_dim, self._no_grad_calls = batch_dim, no_grad_calls
        self._dims: dict[type, int] = {}
        self._training_functions: set[tuple[str, str]] = set()
        self._batch_note = ""
        self._notes: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        return list(self._notes.values())

    def samples_in(self, module: nn.Module, args: Any, kwargs: Any) -> int:
        first = next((each for each in tensors_in((args, kwargs)) if each.ndim), None)
        if first is not None and type(module) not in self._dims:
            self._dims[type(module)] = self._batch_dim(module, first.shape, (args, kwargs))
        if first is not None and 0 < self._dims[type(module)] < first.ndim:
            return int(first.shape[self._dims[type(module)]])
        return count_samples([*args, kwargs, None, None])

    def samples_of_step(self, loaded: int, loader: Any, called: int) -> int:
        """Between those in the loader's batches, and those in the model's inputs."""
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        if loaded and self._given_dim is None and (size or not any(self._dims.values())):
            return loaded
        if self._batch_note:
            self._notes["batch"] = self._batch_note
        return called or loaded

    def note_training_call(self) -> None:
        if not self._training_functions:
            self._training_functions = set(map(_function_of, _users_frames()))

    def is_validation(self) -> bool:
        """Of a call without gradients, of a model that trains and is still in training mode."""
        if self._no_grad_calls:
            return self._no_grad_calls == "validation"
        words, place = [], None
        for frame in _users_frames():
            place = place or Place.at(frame.f_code.co_filename, frame.f_lineno)
            words.append(_lines_around(frame.f_code.co_filename, frame.f_lineno))
            if _function_of(frame) in self._training_functions:
                break
            words.append(frame.f_code.co_name)
        found = bool(_VALIDATION_WORDS.search(" ".join(words)))
        if place:
            taken, other = ("validation", "step") if found else ("a part of the step", "validation")
            self._notes[f"no_grad {found}"] = (
                f"{place} calls a model without gradients, but in training mode. hotlap guessed "
                f"that this is {taken}. If it isn't, pass --no-grad-calls {other}."
            )
        return found

    def _batch_dim(self, module: nn.Module, shape: Any, arguments: Any) -> int:
        if self._given_dim is not None:
            return self._given_dim
        kinds = nn.RNNBase | nn.MultiheadAttention
        layers = [part for part in module.modules() if isinstance(part, kinds)]
        if len(shape) not in (2, 3) or all(layer.batch_first for layer in layers):
            return 0
        for size in _sizes_of_states(layers, arguments):
            if size in shape[:2]:
                return list(shape).index(size)
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        dim = int(module in layers or _TRANSPOSING.isdisjoint(getattr(code, "co_names", ())))
        self._batch_note = (
            f"The model has layers that put the sequence first, and its input is "
            f"{'×'.join(map(str, shape))}. hotlap guessed that the batch is the "
            f"{('first', 'second')[dim]} of those sizes. If it isn't, pass --batch-dim {1 - dim}."
        )
        return dim


def _sizes_of_states(layers: list[Any], arguments: Any) -> Iterator[int]:
    """The batch size, from each argument after the first that fits an RNN as its hidden state."""
    states = {
        (each.num_layers * (1 + each.bidirectional), each.hidden_size)
        for each in layers
        if isinstance(each, nn.RNNBase)
    }
    for tensor in list(tensors_in(arguments))[1:]:
        if tensor.ndim == 3 and (tensor.shape[0], tensor.shape[2]) in states:
            yield tensor.shape[1]


def _users_frames() -> Iterator[FrameType]:
    return (each for each in callers(sys._getframe()) if is_users_file(each.f_code.co_filename))


def _function_of(frame: FrameType) -> tuple[str, str]:
    return frame.f_code.co_filename, frame.f_code.co_qualname


@cache
def _lines_around(path: str, line: int) -> str:
    """This one, and the first of each loop, `if` or `with` that it is in. Without comments."""
    numbers = [line]
    with suppress(CannotEdit):
        around = Source("".join(linecache.getlines(path)).encode()).statements_at(line)
        numbers += [s.lineno for s in around if not isinstance(s, ast.FunctionDef | ast.ClassDef)]
    return " ".join(linecache.getline(path, number).partition("#")[0] for number in numbers)
