"""Saving a runner's model as a file that runs without the user's code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hotlap.data.batches import Call
from hotlap.engines import torch_files
from hotlap.engines.runtimes import FILE_NAMES
from hotlap.engines.shapes import Axes, open_axes
from hotlap.engines.signature import Signature, flat_form
from hotlap.engines.trace_limits import safe_shapes
from hotlap.errors import HotlapError, one_line
from hotlap.knobs.execution.converted import Converted
from hotlap.knobs.execution.engine import Engine
from hotlap.pytorch.calls import calling, get_call, rehearsing
from hotlap.pytorch.tensors import tensors_in
from hotlap.results.models import Artifact, FileKind
from hotlap.runners.runner import Runner

# Loading is the caller's job once the model is a file.
_NOT_STORED = ("batch_size", "workers", "prefetch", "pin_memory", "pipeline", "device")
_IN_THE_FILE = ("int8", "dead_taps")


def model_calls(runner: Runner, batches: Sequence[Any]) -> list[Call]:
    """How the step first calls the model for each batch."""
    calls: list[Call] = []
    # A converted model is saved as it runs. Any other is saved uncompiled, so don't compile it.
    converted = isinstance(runner.settings.backend, Converted)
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
    runner: Runner,
    calls: Sequence[Call],
    folder: Path,
    verify: Callable[[Artifact], None],
    only: FileKind | None = None,
    stem: str = "model",
) -> Artifact:
    """Write the first format that works and passes `verify`, which raises otherwise."""
    problems, settings = [], runner.settings
    in_engine = settings.context.delegated
    for kind, write in _formats(runner, calls):
        if only not in (None, kind):
            continue
        path = folder / FILE_NAMES[kind].replace("model", stem)
        others: list[Path] = []
        try:
            with torch.no_grad(), rehearsing(runner.model):
                signature, others = write(path)
                traced = kind == "torchscript" and signature
                shapes = _traced_shapes(runner, calls, path) if traced else None
            recipe = {
                knob.name: knob.value
                for knob in settings.knobs
                if knob.name not in _NOT_STORED
                and not (isinstance(knob, Converted) or knob.changes_outputs)
                and (kind == "pt2" or not knob.is_backend)
            }
            artifact = Artifact(
                file=path.name,
                kind=kind,
                device=str(runner.device),
                recipe=recipe | {k: v for k, v in in_engine.items() if k not in _IN_THE_FILE},
                signature=signature.to_json() if signature else None,
                shapes=shapes,
                extra_files=[file.name for file in others],
            )
            verify(artifact)
        except Exception as error:
            problem = str(error) if isinstance(error, HotlapError) else one_line(error)
            problems.append(problem if only else f"{kind}: {problem}")
            for file in (path, *others):
                file.unlink(missing_ok=True)
        else:
            return artifact
    raise HotlapError("; ".join(dict.fromkeys(problems)))


# The signature if the file's model is flat, and any other files that were written.
_Written = tuple[Signature | None, list[Path]]


def _formats(
    runner: Runner, calls: Sequence[Call]
) -> Iterator[tuple[FileKind, Callable[[Path], _Written]]]:
    backend = runner.settings.backend
    if isinstance(backend, Engine):
        session = backend.sessions[-1]
        yield session.kind, lambda path: (backend.signature, session.save(path))
    elif isinstance(backend, Converted):
        yield "torchscript", partial(_write_converted, backend)
    else:
        yield "pt2", partial(_write_pt2, runner, calls)
        # TorchScript can't be compiled, so it would not be the model that was measured.
        if backend is None:
            for method in ("script", "trace"):
                yield "torchscript", partial(_write_torchscript, runner, calls[0], method)


def _write_converted(knob: Converted, path: Path) -> _Written:
    torch.jit.save(knob.converted, path)
    return knob.signature, []


def _write_pt2(runner: Runner, calls: Sequence[Call], path: Path) -> _Written:
    flat, tensors = flat_form(runner.model, calls[0])
    torch_files.save_pt2(flat, tensors, _varying_axes(calls), path)
    return flat.signature, []


def _traced_shapes(runner: Runner, calls: Sequence[Call], path: Path) -> list[list[int | None]]:
    traced = torch_files.load_torchscript(path, runner.device)
    return safe_shapes(traced, *flat_form(runner.model, calls[0]), _varying_axes(calls))


def _varying_axes(calls: Sequence[Call]) -> Axes:
    return open_axes([[tensor.shape for tensor in tensors_in(call)] for call in calls])


def _write_torchscript(runner: Runner, call: Call, method: str, path: Path) -> _Written:
    module, signature = torch_files.to_torchscript(runner.model, call, method, freeze=False)
    torch.jit.save(module, path)
    return signature, []
