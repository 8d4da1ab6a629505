"""Targets that are model files: `.onnx` and `.pt2`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from hotlap.basics.files import expanded
from hotlap.data.sources import StandIns
from hotlap.engines import onnx_export, onnx_files, torch_files
from hotlap.engines.onnx_files import Input
from hotlap.engines.onnx_model import OnnxModel
from hotlap.engines.session import why_missing
from hotlap.errors import BadInput, HotlapError, one_line
from hotlap.targets import builtin
from hotlap.targets.models import Classifier
from hotlap.targets.spec import TargetSpec
from hotlap.workload import Origin, Workload

_GENERATED_BATCHES = 4


def file_workload(spec: TargetSpec) -> Workload:
    path = expanded(spec.target).absolute()
    if spec.weights or spec.pretrained:
        raise BadInput(f"{spec.target} brings its own weights")
    try:
        model, inputs = _onnx(path) if path.suffix.lower() == ".onnx" else _pt2(path)
    except HotlapError:
        raise
    except Exception as error:
        raise BadInput(f"{spec.target} is damaged, or is no model: {one_line(error)}") from None
    if spec.data is None:
        spec.refuse("num_classes", "normalize", "subset", reason="it needs --data")
        return _with_random_inputs(model, inputs, spec)
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        raise BadInput(f"--data gives images, and {spec.target} takes {_listed(inputs)}")
    fixed_batch, _, height, _ = inputs[0].shape
    spec = replace(spec, batch_size=spec.batch_size or fixed_batch)
    workload = builtin.image_workload(
        Classifier(model, None, height), builtin.read_images(spec), spec
    )
    if fixed_batch:
        workload.data, workload.val_data = (
            DataLoader(loader.dataset, spec.batch_size, drop_last=True)
            for loader in (workload.data, workload.val_data)
        )
    return workload


def _onnx(path: Path) -> tuple[nn.Module, list[Input]]:
    if missing := why_missing(onnx_export.PACKAGES, "onnx"):
        raise BadInput(missing)
    if not (inputs := onnx_files.inputs_of(path)):
        raise ValueError("it has no inputs")
    onnx_files.size_of(path)  # fails if the file of weights was left behind
    return OnnxModel(path), inputs


def _pt2(path: Path) -> tuple[nn.Module, list[Input]]:
    program = torch_files.load_pt2(path)
    leaves = torch_files.program_inputs(program)
    inputs = [
        Input(
            f"input{index}",
            torch_files.declared_shape(leaf),
            str(leaf.dtype).removeprefix("torch."),
        )
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor)
    ]
    return _Program(
        program, [None if isinstance(x, torch.Tensor) else (x,) for x in leaves]
    ), inputs


class _Program(torch_files.Loaded):
    """Takes the program's tensors in order, however it nests and names them."""

    def __init__(self, program: torch.export.ExportedProgram, constants: list[Any]) -> None:
        super().__init__(program.module())
        self._nesting, self._constants = program.call_spec.in_spec, constants

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        leaves = [constant[0] if constant else next(given) for constant in self._constants]
        args, kwargs = pytree.tree_unflatten(leaves, self._nesting)
        return self.loaded(*args, **kwargs)


def _with_random_inputs(model: nn.Module, inputs: list[Input], spec: TargetSpec) -> Workload:
    given = spec.input_shape or ()
    batch_size = spec.batch_size or (given[0] if given else None)

    def shape_of(declared: Input) -> list[int]:
        wanted = [batch_size or 1, *given[1:]]
        if spec.image_size and len(declared.shape) == 4:
            wanted = [wanted[0], 3, spec.image_size, spec.image_size]
        if None in declared.shape[len(wanted) :]:
            raise BadInput(
                f"{spec.target} takes {_listed(inputs)}: give the sizes with --input-shape"
            )
        return [size or wanted[dim] for dim, size in enumerate(declared.shape)]

    def draw(declared: Input) -> torch.Tensor:
        dtype, shape = getattr(torch, declared.dtype), shape_of(declared)
        # Zeros and ones are valid as tokens, as masks and as segment numbers.
        return (torch.randn(shape) if dtype.is_floating_point else torch.randint(2, shape)).to(
            dtype
        )

    first = shape_of(inputs[0])
    if (batch_size and first[:1] != [batch_size]) or (given and first[1:] != list(given[1:])):
        raise BadInput(f"{spec.target} takes only {_listed(inputs)}")
    drawn = ((tuple(map(draw, inputs)), None) for _ in range(_GENERATED_BATCHES))
    workload = Workload(model, StandIns(drawn))
    workload._origin = Origin(spec.target, "generated random inputs", True, _listed(inputs))
    return workload


def _listed(inputs: list[Input]) -> str:
    return ", ".join("×".join(str(size or "any") for size in each.shape) for each in inputs)
