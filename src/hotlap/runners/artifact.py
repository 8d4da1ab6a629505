"""Saving a runner's model as a file that runs without the user's code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from hotlap.data.batches import Call
from hotlap.engines import torch_files
from hotlap.engines.runtimes import FILE_NAMES
from hotlap.engines.session import Session
from hotlap.engines.shapes import Axes, open_axes
from hotlap.engines.signature import Signature, WrongCall, flat_form
from hotlap.engines.size_bounds import why_outside
from hotlap.engines.trace_limits import branch_bounds, safe_shapes
from hotlap.errors import HotlapError, Rejected, one_line
from hotlap.knobs.base import Role
from hotlap.knobs.execution.converted import Converted
from hotlap.knobs.execution.engine import Engine
from hotlap.pytorch.calls import Forward, calling, get_call, rehearsing
from hotlap.pytorch.closeness import worst_gap
from hotlap.pytorch.extremes import Scan
from hotlap.pytorch.sweep import Refused
from hotlap.pytorch.tensors import on_copies, tensors_in
from hotlap.results.models import Artifact, FileKind
from hotlap.runners.arguments import arguments_of
from hotlap.runners.hf.description import config_in, describe
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner
from hotlap.runners.stored_recipe import NOT_STORED
from hotlap.runners.sweeping import allowed_error, batches_in_data, scan_data, sweep_calls

_IN_THE_FILE = ("int8", "dead_taps")
_SWEEP_SECONDS = 2.0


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
    allowed: float | None = None,
    seconds: float = _SWEEP_SECONDS,
) -> Artifact:
    """Write the first format that works, passes `verify` and stays within `allowed` on the data.

    `verify` raises if the file is wrong. Sweeping the data takes about `seconds`.
    """
    problems, settings = [], runner.settings
    in_engine = settings.context.delegated
    if allowed is None:
        allowed = allowed_error(settings.context, has_metric=True, tolerance=0)
    found = scan_data(runner, seconds / 2)
    calls = [*calls, *_other_sizes(runner.model, calls[0], found)]
    interface = _interface(runner.model, calls[0])
    for kind, write in _formats(runner, calls):
        if only not in (None, kind):
            continue
        path = folder / FILE_NAMES[kind].replace("model", stem)
        others: Sequence[Path] = []
        try:
            with torch.no_grad(), rehearsing(runner.model):
                signature, others, bounds = write(path)
                shapes = None
                if kind == "torchscript" and signature:
                    shapes, bounds = _trace_limits(runner, calls, path)
            recipe = {
                knob.name: knob.value
                for knob in settings.knobs
                if knob.name not in NOT_STORED
                and not (isinstance(knob, Converted) or knob.role is Role.MODEL)
                and (kind == "pt2" or not knob.role.is_backend)
            }
            artifact = Artifact(
                file=path.name,
                kind=kind,
                device=str(runner.device),
                recipe=recipe | {k: v for k, v in in_engine.items() if k not in _IN_THE_FILE},
                signature=signature.to_json() if signature else None,
                shapes=shapes,
                extra_files=[file.name for file in others],
                bounds=list(bounds),
                **interface,
            )
            verify(artifact)
            predict = _refusing(artifact, folder, runner.model, allowed)
            coverage = sweep_calls(runner.model, predict, found, allowed, seconds / 2)
            artifact.coverage = coverage.described(batches_in_data(runner))
        except Exception as error:
            problem = str(error) if isinstance(error, HotlapError) else one_line(error)
            problems.append(problem if only else f"{kind}: {problem}")
            for file in (path, *others):
                file.unlink(missing_ok=True)
        else:
            return artifact
    raise HotlapError("; ".join(dict.fromkeys(problems)))


def _interface(model: nn.Module, call: Call) -> dict[str, Any]:
    """The fields of an Artifact that let it stand in for the model."""
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    if pretrained := describe(model):
        with torch.no_grad(), rehearsing(model):
            pretrained = describe(model, on_copies(model._call_impl, *call))
    return {
        "dtype": str(next(dtypes, torch.float32)).removeprefix("torch."),
        "arguments": arguments_of(model, call, config_in(model)),
        "pretrained": pretrained,
    }


def _other_sizes(model: nn.Module, first: Call, found: Scan) -> list[Call]:
    """The calls of extreme size that one file could take along with `first`."""
    signature, ranks, calls = Signature.of(first, None), _ranks(first), []
    for case in found.of_extreme_size:
        for call in case.inputs:
            with suppress(Exception), torch.no_grad(), rehearsing(model):
                signature.flatten(*call)
                if _ranks(call) == ranks and _shapes(call) != _shapes(first):
                    on_copies(model, *call)  # which may not take it either
                    calls.append(call)
    return calls


def _shapes(call: Call) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(call)]


def _ranks(call: Call) -> list[tuple[int, torch.dtype]]:
    return [(tensor.ndim, tensor.dtype) for tensor in tensors_in(call)]


def _refusing(artifact: Artifact, folder: Path, model: nn.Module, allowed: float) -> Forward:
    """The file, for the sweep. Outside its bounds it may fail, but not be wrong in silence.

    Nothing enforces the bounds in the user's own runtime, and this is the user's own data.
    """
    predict = Predictor(replace(artifact, bounds=[]), folder, compiled=False)
    signature = Signature.from_json(artifact.signature) if artifact.signature else None

    def call(*args: Any, **kwargs: Any) -> Any:
        outside = None
        try:
            if signature:
                outside = why_outside(artifact.bounds, signature.flatten(args, kwargs))
            output = on_copies(predict, args, kwargs)
        except Exception as error:
            if outside or isinstance(error, WrongCall):
                raise Refused(outside or str(error)) from None
            raise
        if not outside:
            return output
        ours, expected = (list(tensors_in(o)) for o in (output, model._call_impl(*args, **kwargs)))
        if (gap := worst_gap(ours, expected)).error > allowed:
            raise Rejected(f"{gap.what}: the model branches on a size, so {outside}")
        raise Refused(outside)

    return call


class _Written(NamedTuple):
    # If the file's model is flat.
    signature: Signature | None
    other_files: Sequence[Path] = ()
    bounds: Sequence[str] = ()


def _formats(
    runner: Runner, calls: Sequence[Call]
) -> Iterator[tuple[FileKind, Callable[[Path], _Written]]]:
    backend = runner.settings.backend
    if isinstance(backend, Engine):
        session = _widest_session(runner, backend, calls)
        yield (
            session.kind,
            lambda path: _Written(backend.signature, session.save(path), session.bounds),
        )
    elif isinstance(backend, Converted):
        yield "torchscript", partial(_write_converted, backend)
    else:
        yield "pt2", partial(_write_pt2, runner, calls)
        # TorchScript can't be compiled, so it would not be the model that was measured.
        if backend is None:
            for method in ("script", "trace"):
                yield "torchscript", partial(_write_torchscript, runner, calls[0], method)


def _widest_session(runner: Runner, engine: Engine, calls: Sequence[Call]) -> Session:
    """Of those that take the first call, the latest that takes the most."""
    assert engine.signature
    inputs = []
    for call in calls:
        with suppress(WrongCall):
            inputs.append(engine.signature.flatten(*call))
            if not any(session.accepts(inputs[-1]) for session in engine.sessions):
                with torch.no_grad():
                    runner.model(*call.args, **call.kwargs)  # which exports again
    return max(
        reversed(engine.sessions),
        key=lambda session: (session.accepts(inputs[0]), sum(map(session.accepts, inputs))),
    )


def _write_converted(knob: Converted, path: Path) -> _Written:
    torch.jit.save(knob.converted, path)
    return _Written(knob.signature)


def _write_pt2(runner: Runner, calls: Sequence[Call], path: Path) -> _Written:
    flat, tensors = flat_form(runner.model, calls[0])
    bounds = torch_files.save_pt2(flat, tensors, _varying_axes(calls), path)
    return _Written(flat.signature, bounds=bounds)


def _trace_limits(
    runner: Runner, calls: Sequence[Call], path: Path
) -> tuple[list[list[int | None]], list[str]]:
    traced, axes = torch_files.load_torchscript(path, runner.device), _varying_axes(calls)
    flat, tensors = flat_form(runner.model, calls[0])
    bounds = branch_bounds(flat, tensors, axes)
    return safe_shapes(traced, flat, tensors, axes, bounds), bounds


def _varying_axes(calls: Sequence[Call]) -> Axes:
    return open_axes(list(map(_shapes, calls)))


def _write_torchscript(runner: Runner, call: Call, method: str, path: Path) -> _Written:
    module, signature = torch_files.to_torchscript(runner.model, call, method, freeze=False)
    torch.jit.save(module, path)
    return _Written(signature)
