"""Optional arguments: which values mean the same as leaving them out, so that a file takes both."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.signature import WrongCall
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import rehearsing
from hotlap.pytorch.closeness import least_exact_bound, worst_gap
from hotlap.pytorch.tensors import map_tensors, on_copies, tensors_in
from hotlap.results.models import Arguments

_IDS = "input_ids"
# What models usually do without these. Some don't, so each is tried on the model.
_FILLERS = {"attention_mask": 1, "token_type_ids": 0}
_SWITCHES = {"output_attentions": False, "output_hidden_states": False, "use_cache": False}


def arguments_of(model: nn.Module, call: Call, config: object = None) -> Arguments:
    """`config` is that of a Hugging Face model."""
    parameters: Mapping[str, inspect.Parameter] = {}
    with suppress(TypeError, ValueError, RuntimeError):  # TorchScript has no signature
        parameters = inspect.signature(model.forward).parameters
    found = Arguments(
        positional=[name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD],
        defaults={name: [p.default] for name, p in parameters.items() if _is_plain(p.default)},
    )
    named = dict(zip(found.positional, call.args, strict=False)) | call.kwargs
    if len(named) < len(call.args) + len(call.kwargs):
        return found
    if len({tensor.shape[:1] for tensor in tensors_in(named)} - {()}) == 1:
        named = map_tensors(lambda tensor: tensor[:1] if tensor.ndim else tensor, named)
    for name, value in _SWITCHES.items() if config else ():
        if _is_neutral(model, named, name, value):
            found.defaults[name] = [None, value]
    if isinstance(ids := named.get(_IDS), torch.Tensor) and ids.ndim == 2 and ids.shape[1] > 1:
        named[_IDS] = ids = ids.clone()
        # Given no mask, some models make one from the padding.
        ids[:, 1] = getattr(config, "pad_token_id", None) or 0
        for name, filler in _FILLERS.items():
            like = named.get(name)
            like = like if isinstance(like, torch.Tensor) else ids
            is_usual = (like.shape, like.dtype) == (ids.shape, ids.dtype)
            if is_usual and _is_neutral(model, named, name, torch.full_like(ids, filler)):
                found.fillers[name] = filler
                found.defaults.setdefault(name, [None] if config else [])
    return found


def as_exported(arguments: Arguments, exported: Call, given: Call) -> Call:
    """The same call in the form that the file takes. What can't be put so is left to be refused."""
    names = arguments.positional
    if max(len(given.args), len(exported.args)) > len(names):
        return given
    named = dict(zip(names, given.args, strict=False))
    if twice := named.keys() & given.kwargs.keys():
        raise WrongCall(f"{min(twice)} is given both by position and by name")
    named |= given.kwargs
    wanted = dict(zip(names, exported.args, strict=False)) | exported.kwargs
    ids = named.get(_IDS)
    for name in named.keys() - wanted.keys():
        if not _means_nothing(arguments, name, named.pop(name), ids):
            raise WrongCall(f"the model was exported without {name}, which may change its output")
    for name, example in wanted.items():
        if name in named and not _is_default(arguments, name, named[name]):
            continue
        if _is_default(arguments, name, example):
            named[name] = example
        elif name in arguments.fillers and isinstance(ids, torch.Tensor):
            named[name] = torch.full_like(ids, arguments.fillers[name])
        else:
            raise WrongCall(f"the model was exported with {name}, which this call leaves out")
    return Call(tuple(named.pop(name) for name in names[: len(exported.args)]), named)


def _means_nothing(arguments: Arguments, name: str, value: Any, ids: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return _is_default(arguments, name, value)
    fits = name in arguments.fillers and value.shape == getattr(ids, "shape", None)
    return fits and not value.is_floating_point() and bool(value.eq(arguments.fillers[name]).all())


def _is_default(arguments: Arguments, name: str, value: Any) -> bool:
    defaults = arguments.defaults.get(name, ())
    return any(type(value) is type(each) and value == each for each in defaults)


def _is_plain(value: object) -> bool:
    if type(value) in (int, float):
        return math.isfinite(value) and abs(value) < 2**63  # type: ignore[arg-type]
    return type(value) in (type(None), bool, str)


def _is_neutral(model: nn.Module, named: dict[str, Any], name: str, value: Any) -> bool:
    def outputs(kwargs: dict[str, Any]) -> list[torch.Tensor]:
        with seeded(0), torch.no_grad(), rehearsing(model):
            return list(tensors_in(on_copies(model._call_impl, (), kwargs)))

    try:
        expected = outputs({key: each for key, each in named.items() if key != name})
        ours = outputs(named | {name: value})
    except Exception:  # it needs the argument, or doesn't take it
        return False
    return worst_gap(ours, expected).error <= least_exact_bound(expected)
