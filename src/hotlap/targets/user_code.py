"""Targets in the user's own code: `file.py:function` and `package.module:function`."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hotlap.basics.files import expanded
from hotlap.data.sources import StandIns
from hotlap.errors import BadInput, unknown
from hotlap.targets import builtin
from hotlap.targets.models import Classifier
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Origin, Workload

_GENERATED_BATCHES = 4


def user_workload(spec: TargetSpec) -> Workload:
    if spec.pretrained:
        raise BadInput("--pretrained is for built-in targets; give your own model --weights")
    made = _call_target(spec.target)
    if isinstance(made, Workload):
        for_data = ("data", "image_size", "num_classes", "normalize", "input_shape", "subset")
        spec.refuse(*for_data, reason=f"{spec.target} brings its own data")
        made._origin = Origin(spec.target)
        return made
    if not isinstance(made, nn.Module):
        raise BadInput(
            f"{spec.target} returned {type(made).__name__}, "
            "but must return a hotlap.Workload or a torch.nn.Module"
        )
    if spec.data is not None:
        spec.refuse("input_shape", reason="with --data, use --image-size and --batch-size")
        return builtin.image_workload(Classifier(made), builtin.read_images(spec), spec)
    if spec.input_shape is None:
        raise BadInput(
            f"{spec.target} returned a bare module, so give its input with --input-shape "
            "(batch first, such as 8,3,32,32) or --data, or return a hotlap.Workload"
        )
    spec.refuse("image_size", "num_classes", "normalize", "subset", reason="it needs --data")
    return _with_random_inputs(made, spec.input_shape, spec)


def _with_random_inputs(model: nn.Module, shape: tuple[int, ...], spec: TargetSpec) -> Workload:
    shape = (spec.batch_size or shape[0], *shape[1:])
    first = next((m for m in model.modules() if next(m.parameters(False), None) is not None), None)
    dtype = next(first.parameters()).dtype if first is not None else None

    def draw() -> torch.Tensor:
        if isinstance(first, nn.Embedding):
            return torch.randint(first.num_embeddings, shape)
        return torch.randn(shape, dtype=dtype)

    workload = Workload(model, StandIns(draw() for _ in range(_GENERATED_BATCHES)))
    shape_text = "×".join(map(str, shape))
    workload._origin = Origin(
        spec.target, "generated random inputs", True, f"{shape_text} (--input-shape, batch first)"
    )
    return workload


def _call_target(target: str) -> Any:
    where, _, name = target.rpartition(":")
    module = _import_file(expanded(where)) if where.endswith(".py") else _import(where)
    if not hasattr(module, name):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise unknown(f"function in {where}:", name, own)
    found = getattr(module, name)
    if isinstance(found, Workload | nn.Module) or not callable(found):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise BadInput(f"{target} must be callable without arguments: {error}") from None
    return found()


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    sys.path.insert(0, str(path.parent))  # as for `python file.py`, so it finds its neighbours
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    loading = importlib.util.spec_from_file_location(name, path)
    assert loading and loading.loader
    module = sys.modules[name] = importlib.util.module_from_spec(loading)
    loading.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(f"{name!r} is neither a .py file nor a module's name")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        nearby = [file.stem for file in Path.cwd().glob("*.py")]
        raise unknown("module", name, ["torchvision", *nearby]) from None
