"""Telling whether a model is the very one that an earlier run exported, without exporting it."""

import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakTensorKeyDictionary

from hotlap.basics.collection import without_collection
from hotlap.engines.shapes import Tensors
from hotlap.engines.shelf import digest

# What these run differs from call to call, and their versions stand for them.
_VERSIONED = {"torch", "hotlap", *sys.stdlib_module_names}


def fingerprint(model: nn.Module, tensors: Tensors) -> str | None:
    """Of one call: its operators, what flows between them, its weights and the code that ran.

    The inputs' values are no part of it. None if the call can't be watched.
    """
    if sys.getprofile():
        return None
    tensors = [tensor.clone() for tensor in tensors]
    operators = _Operators(tensors)
    called = _Called()
    try:
        # The collector would run other code's finalizers and callbacks at some point of the call.
        with torch.no_grad(), without_collection(), operators:
            sys.setprofile(called.note)
            try:
                outputs = model(*tensors)
            finally:
                sys.setprofile(None)
        operators.note(outputs)
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
        return digest([*operators.parts, layers, *map(_essence, called.codes)])
    except Exception:
        return None


def _essence(code: object) -> object:
    """Without the file's name and line numbers. A set's order differs between processes."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_essence(each) for each in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


class _Called:
    """The code that a call runs, but for imports, which only the first call makes."""

    def __init__(self) -> None:
        self.codes: dict[CodeType, None] = {}
        self._import: FrameType | None = None

    def note(self, frame: FrameType, event: str, _: object) -> None:
        if self._import:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            module = str(frame.f_globals.get("__name__"))
            if module == "importlib._bootstrap":
                self._import = frame
            elif module.partition(".")[0] not in _VERSIONED:
                self.codes[frame.f_code] = None


class _Operators(TorchDispatchMode):
    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.parts: list[object] = []
        self._numbers = WeakTensorKeyDictionary()
        self._number(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.parts.append(str(func))
        self.note((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._number(result)
        return result

    def note(self, values: object) -> None:
        leaves, structure = tree_flatten(values)
        self.parts.append(str(structure))
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor):
                self.parts.append(leaf)
            elif leaf in self._numbers:
                self.parts.append(f"tensor {self._numbers[leaf]}")
            else:  # a weight or a constant
                self.parts.append(leaf)
                self._number(leaf)

    def _number(self, values: object) -> None:
        for leaf in tree_flatten(values)[0]:
            if isinstance(leaf, torch.Tensor):
                self._numbers[leaf] = len(self.parts)
                self.parts.append((leaf.dtype, leaf.shape))
