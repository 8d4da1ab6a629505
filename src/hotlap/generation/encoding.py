"""Running the encoder once for the same input, within one generation.

Whisper encodes its audio to detect the language, again to transcribe it, and again for each
temperature that it falls back to.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import nn

from hotlap.generation.wrapping import wrapping
from hotlap.graphs.python_state import PLAIN_VALUES
from hotlap.pytorch.calls import Forward, has_hooks
from hotlap.pytorch.tensors import map_tensors

# What transformers does where these are not given.
_USUAL = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}


@contextmanager
def encoding_once(
    model: Any, on_repeat: Callable[[Forward], Any], only_counts: bool = False
) -> Iterator[None]:
    """`on_repeat(answer)` returns `answer()`. With `only_counts`, that runs the encoder again."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    if encoder is model:
        yield
        return
    last: list[Any] = []

    def call(plain: Forward, kwargs: dict[str, Any], *args: Any) -> Any:
        parts = () if only_counts else encoder.modules()
        if torch.is_grad_enabled() or any(part.training or has_hooks(part) for part in parts):
            return plain(*args, **kwargs)
        given = _arguments(encoder, args, kwargs)
        if last and _same(given, last[0]):
            if only_counts:
                return on_repeat(lambda: plain(*args, **kwargs))
            return on_repeat(lambda: map_tensors(torch.clone, last[1]))
        given = map_tensors(torch.clone, given)
        output = plain(*args, **kwargs)
        last[:] = given, map_tensors(torch.clone, output)
        return output

    with wrapping(encoder, call, takes_args=True):
        yield


def _arguments(encoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, and without those that make no difference."""
    forward, config = inspect.unwrap(encoder.forward), getattr(encoder, "config", None)
    names = [*inspect.signature(encoder.forward).parameters, *map(str, range(len(args)))]
    given = dict(zip(names, args, strict=False)) | kwargs
    usual = {name: getattr(config, name, value) for name, value in _USUAL.items()}
    unread = _unread(forward.__code__) if hasattr(forward, "__code__") else set()
    return usual | {k: v for k, v in given.items() if v is not None and k not in unread}


@functools.cache
def _unread(code: CodeType) -> set[str]:
    """The parameters that a function never mentions, as Whisper's doesn't its mask."""
    if {"locals", "vars"} & set(code.co_names):
        return set()
    mentioned = set(code.co_cellvars)
    for each in dis.get_instructions(code):
        if "FAST" in each.opname:
            mentioned.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - mentioned


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return (one.dtype, one.device) == (other.dtype, other.device) and one.equal(other)
    return type(one) is type(other) and isinstance(one, PLAIN_VALUES) and one == other
