"""How a model is called and what it returns, so that an engine can deal in flat tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.errors import BadInput, HotlapError
from hotlap.pytorch.tensors import map_tensors, named_items, tensors_in, with_tensors


class WrongCall(BadInput):
    """The arguments are not those that the model was exported with."""


class Fields(dict[str, Any]):
    """Stands in for an output class of the user's: `output.logits` and `output["logits"]` work."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if type(key) is not int:
            raise KeyError(key)
        return self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(value for value in self.values() if value is not None)


@dataclass(frozen=True)
class Signature:
    """An example call and its output, with every tensor emptied."""

    call: Call
    output: Any

    @classmethod
    def of(cls, call: Call, output: Any) -> "Signature":
        return cls(*map_tensors(lambda _: torch.empty(0), (call, output)))

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        if (
            self._takes_one_tensor
            and len(args) == 1
            and not kwargs
            and type(args[0]) is torch.Tensor
        ):
            return [args[0]]
        found: list[torch.Tensor] = []
        _collect(self.call.args, args, "positional arguments", found)
        if kwargs or self.call.kwargs:
            _collect(self.call.kwargs, kwargs, "keyword arguments", found)
        return found

    def fill_output(self, tensors: Sequence[torch.Tensor]) -> Any:
        output = self.output
        return tensors[0] if type(output) is torch.Tensor else with_tensors(output, tensors)

    @property
    def is_one_to_one(self) -> bool:
        """Whether it takes one tensor and returns one."""
        return self._takes_one_tensor and type(self.output) is torch.Tensor

    @cached_property
    def _takes_one_tensor(self) -> bool:
        """The usual case has a short cut, since a small model's whole call is microseconds."""
        return list(map(type, self.call.args)) == [torch.Tensor] and not self.call.kwargs

    def to_json(self) -> dict[str, Any]:
        parts = {"args": self.call.args, "kwargs": self.call.kwargs, "output": self.output}
        return {name: _encode(part) for name, part in parts.items()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Signature":
        call = Call(_decode(content["args"]), _decode(content["kwargs"]))
        return cls(call, _decode(content["output"]))


class Flat(nn.Module):
    """`model`, taking and returning nothing but tensors."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.signature = signature
        self.training = model.training

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = with_tensors(self.signature.call, tensors)
        return tuple(tensors_in(self.model(*args, **kwargs)))


def flat_form(model: nn.Module, call: Call) -> tuple[Flat, tuple[torch.Tensor, ...]]:
    """The flat model and its example inputs. Runs the model once."""
    # Cloned, because a tracer can't use tensors that were made in inference mode.
    call = map_tensors(lambda tensor: tensor.detach().clone(), call)
    return flat_like(model, call, model(*call.args, **call.kwargs)), tuple(tensors_in(call))


def flat_like(model: nn.Module, call: Call, output: Any) -> Flat:
    """The flat model, from a call that was made already."""
    signature = Signature.of(call, output)
    _require_tensors(signature.output)
    return Flat(model, signature)


def outline(tree: Any) -> object:
    """Its containers and plain values, and the kind of each tensor. Raises WrongCall for any
    other object, in which anything might change unseen."""
    if isinstance(tree, torch.Tensor):
        if tree.layout != torch.strided or tree.is_nested:
            raise WrongCall("it is given a sparse or nested tensor")
        return tree.dtype, tree.ndim, tree.device.type
    if isinstance(tree, tuple | list):
        return tuple(map(outline, tree))
    if (fields := named_items(tree)) is not None:
        return tuple((name, outline(item)) for name, item in fields.items())
    if tree is None or isinstance(tree, bool | int | float | str | Enum | torch.dtype):
        return repr(tree)
    raise WrongCall(f"it is given a {type(tree).__name__}, not only tensors and plain values")


def _require_tensors(output: Any) -> None:
    """Anything else in the output would keep the value that it had at the first call."""
    fields = named_items(output)
    if isinstance(output, tuple | list) or fields is not None:
        for item in output if fields is None else fields.values():
            _require_tensors(item)
    elif not (output is None or isinstance(output, torch.Tensor)):
        raise HotlapError(f"the model's output holds a {type(output).__name__}, not only tensors")


def _collect(template: Any, given: Any, where: str, found: list[torch.Tensor]) -> None:
    if isinstance(template, torch.Tensor):
        if not isinstance(given, torch.Tensor):
            raise WrongCall(f"{where}: expected a tensor, got {type(given).__name__}")
        found.append(given)
    elif isinstance(template, tuple | list):
        if not isinstance(given, tuple | list) or len(given) != len(template):
            raise WrongCall(f"{where}: expected {len(template)} of them")
        for expected, item in zip(template, given, strict=True):
            _collect(expected, item, where, found)
    elif (fields := named_items(template)) is not None:
        items = named_items(given) or {}
        if items.keys() != fields.keys():
            raise WrongCall(f"{where}: expected {list(fields)}, got {list(items)}")
        for name, expected in fields.items():
            _collect(expected, items[name], str(name), found)
    elif getattr(given, "ndim", 0) or isinstance(given, torch.Tensor) or given != template:
        raise WrongCall(f"{where}: the model was exported for the value {template!r}")


def _encode(tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return "tensor"
    if isinstance(tree, tuple | list):
        return {"list" if isinstance(tree, list) else "tuple": [_encode(item) for item in tree]}
    if (fields := named_items(tree)) is not None:
        return {"dict": {str(name): _encode(item) for name, item in fields.items()}}
    if tree is None or isinstance(tree, bool | int | float | str):
        return {"value": tree}
    raise HotlapError(f"an exported model can't take or return a {type(tree).__name__}")


def _decode(content: Any) -> Any:
    if content == "tensor":
        return torch.empty(0)
    ((kind, inner),) = content.items()
    if kind == "dict":
        return Fields({name: _decode(item) for name, item in inner.items()})
    if kind == "value":
        return inner
    return (list if kind == "list" else tuple)(map(_decode, inner))
