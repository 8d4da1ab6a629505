"""PyTorch's own model files, which load without the model's source: TorchScript and `.pt2`."""

import ast
import io
import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines.shapes import Axes, Tensors, export_open
from hotlap.engines.signature import Flat, Signature, flat_form
from hotlap.engines.size_bounds import bounds_of
from hotlap.engines.trace_limits import bounds_at_size_one, refuse_value_reads
from hotlap.errors import BadInput

_PLAIN_PT2_ENTRY = re.compile(
    r"[^/]+/(archive_format|archive_version|byteorder|\.data/\w+|models/model\.json"
    r"|data/(weights|constants)/(weight_\d+|tensor_\d+|model_\w+_config\.json))"
)
_SKIPPED_PT2_ENTRY = re.compile(r"[^/]+/(data/sample_inputs|extra)/")
_ARITHMETIC = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.Tuple)
_ARITHMETIC += (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)  # type: ignore[assignment]
# sympy's classes, its constants, the symbols of sizes, and numbers as text.
_SIZE_WORD = re.compile(
    r"[A-Z][A-Za-z_0-9]*|floor|ceiling|true|false|(int_)?oo|[a-z]{1,3}\d+|[-+.e\d]+"
)


def to_torchscript(
    model: nn.Module, call: Call, method: str, freeze: bool
) -> tuple[torch.jit.ScriptModule, Signature | None]:
    """The module, with its signature if it is flat. A scripted one is called as the model is."""
    signature = None
    with warnings.catch_warnings(action="ignore"):
        if method == "script":
            module = torch.jit.script(model)
        else:
            flat, tensors = flat_form(model, call)
            refuse_value_reads(flat, tensors)
            module, signature = torch.jit.trace(flat, tensors, check_trace=False), flat.signature
        return (torch.jit.freeze(module) if freeze else module), signature


def load_torchscript(path: Path, device: torch.device) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        module: nn.Module = torch.jit.load(path, map_location=device)
    return module


def save_pt2(model: Flat, tensors: Tensors, axes: Axes, path: Path) -> list[str]:
    """Returns the bounds on its inputs' sizes."""

    def export(examples: Tensors, dynamic_shapes: Any) -> tuple[Any, list[str]]:
        program = torch.export.export(model, tuple(examples), dynamic_shapes=dynamic_shapes)
        bounds = bounds_of(program)
        if dynamic_shapes:
            bounds += bounds_at_size_one(_unguarded(program), model, examples, axes)
        return program, bounds

    with warnings.catch_warnings(action="ignore"):
        program, bounds = export_open(export, tensors, axes)
        program.example_inputs = None  # they are the user's data, and would be pickled
        for node in program.graph.nodes:  # the user's source lines and paths
            node.meta.pop("stack_trace", None)
        torch.export.save(program, path)
    return bounds


def _unguarded(program: torch.export.ExportedProgram) -> nn.Module:
    """Without the guards that come as source text, which `module()` would run."""
    with mock.patch.object(program, "_guards_code", [], create=True):
        return program.module()


def load_pt2(path: Path) -> torch.export.ExportedProgram:
    """Load a file of graph and plain tensors. `torch.export.load` would unpickle anything else."""
    plain = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(plain, "w") as copy:
        for entry in archive.infolist():
            # The example inputs are a pickle, and the graph says all that is needed of them.
            content = b"" if _SKIPPED_PT2_ENTRY.match(entry.filename) else archive.read(entry)
            pickled = content and not _PLAIN_PT2_ENTRY.fullmatch(entry.filename)
            if content and not pickled and entry.filename.endswith("_config.json"):
                pickled = any(
                    payload["use_pickle"] or not re.match("weight_|tensor_", payload["path_name"])
                    for payload in json.loads(content)["config"].values()
                )
            if pickled:
                raise BadInput(f"{path} holds more than a graph and tensors ({entry.filename})")
            if entry.filename.endswith(".json") and content:
                json.loads(content, object_hook=_refuse_code)
            copy.writestr(entry.filename, content)
    plain.seek(0)
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.load(plain)
    program._guards_code = []  # source text, which `module()` would run
    return program


def _refuse_code(fields: dict[str, Any]) -> dict[str, Any]:
    """PyTorch evaluates the expressions for sizes, so they may hold nothing but arithmetic."""
    expression = fields.get("expr_str")
    if isinstance(expression, str):
        for node in ast.walk(ast.parse(expression, mode="eval")):
            name = node.id if isinstance(node, ast.Name) else getattr(node, "value", None)
            if not isinstance(node, _ARITHMETIC) or (
                isinstance(name, str) and not _SIZE_WORD.fullmatch(name)
            ):
                raise BadInput(f"the file holds code where a size should be: {expression[:80]}")
    return fields


def program_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    """A stand-in for each tensor that it takes, and the value of each constant."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    names = program.graph_signature.user_inputs
    return [values.get(name, name) if isinstance(name, str) else name for name in names]


def declared_shape(stand_in: torch.Tensor) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in stand_in.shape]


class Loaded(nn.Module):
    """An ordinary module around a loaded one, which knobs can hook into."""

    def __init__(self, loaded: Any) -> None:
        super().__init__()
        self.loaded = loaded
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.loaded(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """The file's mode is fixed, and an exported program raises when asked to change it."""
        return self
