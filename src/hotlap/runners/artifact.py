"""Saving a runner's model as a file that runs without the user's code."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from hotlap.calls import calling, get_call, rehearsing
from hotlap.data.batches import Call
from hotlap.engines import torch_files
from hotlap.engines.shapes import Axes, open_axes
from hotlap.engines.signature import Signature, flat_form
from hotlap.engines.trace_limits import safe_shapes
from hotlap.errors import HotlapError, one_line
from hotlap.knobs.converted import Converted
from hotlap.knobs.engine import Engine
from hotlap.results.models import Artifact
from hotlap.runners.runner import Runner
from hotlap.tensors import tensors_in

FILE_NAMES = {"onnx": "model.onnx", "pt2": "model.pt2", "torchscript": "model.torchscript.pt"}

# Loading is the caller's job once the model is a file.
_NOT_STORED = ("batch_size", "workers", "prefetch", "pin_memory", "pipeline", "device")


def model_calls(runner: Runner, batches: Sequence[Any]) -> list[Call]:
    """How the step first calls the model for each batch."""
    calls: list[Call] = []
    # A converted model is saved as it runs. Any other is saved uncompiled, so don't compile it.
    converted = any(isinstance(knob, Converted) for knob in runner.settings.knobs)
    inner = get_call(runner.model) if converted else runner.model._call_impl

    def recording(*args: Any, **kwargs: Any) -> Any:
        seen.append(Call(args, kwargs))
        return inner(*args, **kwargs)

    with calling(runner.model, recording):
        for batch in batches:
            seen: list[Call] = []
            runner.step(batch)
            calls += seen[:1]
    if not calls:
        raise HotlapError("the step never calls model(...), so there is no call to export")
    return calls


def save_artifact(
    runner: Runner, calls: Sequence[Call], folder: Path, verify: Callable[[Artifact], None]
) -> Artifact:
    """Write the first format that works and passes `verify`, which raises otherwise."""
    problems = []
    for kind, write in _formats(runner, calls):
        path = folder / FILE_NAMES[kind]
        try:
            with torch.no_grad(), rehearsing(runner.model):
                signature = write(path)
                traced = kind == "torchscript" and signature
                shapes = _traced_shapes(runner, calls, path) if traced else None
            artifact = Artifact(
                file=path.name,
                kind=kind,
                device=str(runner.device),
                recipe={
                    knob.name: knob.value
                    for knob in runner.settings.knobs
                    if knob.name not in _NOT_STORED
                    and not isinstance(knob, Converted)
                    and (kind == "pt2" or not knob.is_backend)
                },
                signature=signature.to_json() if signature else None,
                shapes=shapes,
                extra_files=[file.name for file in folder.glob(f"{path.name}.*")],
            )
            verify(artifact)
        except Exception as error:
            problems.append(f"{kind}: {one_line(error)}")
            path.unlink(missing_ok=True)
        else:
            return artifact
    raise HotlapError("; ".join(problems))


_Writer = Callable[[Path], Signature | None]


def _formats(
    runner: Runner, calls: Sequence[Call]
) -> Iterator[tuple[Literal["onnx", "pt2", "torchscript"], _Writer]]:
    converted = next((k for k in runner.settings.knobs if isinstance(k, Converted)), None)
    if isinstance(converted, Engine):
        yield "onnx", partial(_copy_onnx, converted)
    elif converted:
        yield "torchscript", partial(_write_converted, converted)
    else:
        yield "pt2", partial(_write_pt2, runner, calls)
        # TorchScript can't be compiled, so it would not be the model that was measured.
        if not any(knob.is_backend for knob in runner.settings.knobs):
            for method in ("script", "trace"):
                yield "torchscript", partial(_write_torchscript, runner, calls[0], method)


def _copy_onnx(engine: Engine, path: Path) -> Signature | None:
    shutil.copytree(engine.sessions[-1].path.parent, path.parent, dirs_exist_ok=True)
    return engine.signature


def _write_converted(knob: Converted, path: Path) -> Signature | None:
    torch.jit.save(knob.converted, path)
    return knob.signature


def _write_pt2(runner: Runner, calls: Sequence[Call], path: Path) -> Signature:
    flat, tensors = flat_form(runner.model, calls[0])
    torch_files.save_pt2(flat, tensors, _varying_axes(calls), path)
    return flat.signature


def _traced_shapes(runner: Runner, calls: Sequence[Call], path: Path) -> list[list[int | None]]:
    traced = torch_files.load_torchscript(path, runner.device)
    return safe_shapes(traced, *flat_form(runner.model, calls[0]), _varying_axes(calls))


def _varying_axes(calls: Sequence[Call]) -> Axes:
    return open_axes([[tensor.shape for tensor in tensors_in(call)] for call in calls])


def _write_torchscript(runner: Runner, call: Call, method: str, path: Path) -> Signature | None:
    module, signature = torch_files.to_torchscript(runner.model, call, method, freeze=False)
    torch.jit.save(module, path)
    return signature
