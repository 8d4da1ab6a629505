"""A saved inference model, loaded and ready to call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hotlap.data.batches import LABELS, to_device
from hotlap.engines import torch_files
from hotlap.engines.runtimes import BY_KIND
from hotlap.engines.session import Setup
from hotlap.engines.shapes import require_fit
from hotlap.engines.signature import Signature, WrongCall
from hotlap.engines.size_bounds import why_outside
from hotlap.errors import BadInput, HotlapError, Unavailable, missing_file, one_line
from hotlap.knobs import registry
from hotlap.knobs.base import Context, Role
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.machine.flags import TorchFlags, flags_kept
from hotlap.pytorch.calls import Forward
from hotlap.results.models import Artifact


class Predictor:
    """Call it as the model was called. Torch's global settings change only during a call."""

    def __init__(self, artifact: Artifact, folder: Path, compiled: bool = True) -> None:
        """`compiled=False` skips compiling, to check the file itself quickly."""
        self._device = devices.parse_device(artifact.device)
        if absent := devices.why_absent(self._device, devices.device_counts()):
            raise Unavailable(f"this model was tuned for {self._device}, but {absent}")
        recipe = registry.resolve(artifact.recipe)
        for knob in registry.switched_on(recipe):
            if knob.role is Role.SERVING:  # the file's engine gets these
                del recipe[knob.name]
        if not compiled:
            recipe.pop("compile", None)
        if reason := registry.why_unavailable(recipe, Situation.of_machine("infer", self._device)):
            raise Unavailable(reason)
        self._signature = Signature.from_json(artifact.signature) if artifact.signature else None
        self._shapes, self._bounds = artifact.shapes, tuple(artifact.bounds)
        settings = Settings(recipe, Context("infer", self._device, folder))
        with flags_kept():
            before = TorchFlags.current()
            settings.on_process()
            self._flags = {
                name: value
                for name, value in TorchFlags.current()._asdict().items()
                if value != getattr(before, name) and artifact.kind not in BY_KIND
            }
            self._model = self._open(artifact, folder / Path(artifact.file).name, settings)
        signature, is_plain = self._signature, not (self._flags or self._shapes or self._bounds)
        self._is_direct = (
            is_plain and self._device.type == "cpu" and signature and signature.is_one_to_one
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The usual case has a short cut, since a small model's whole call is microseconds.
        if self._is_direct and len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:
            return self._model(args[0])[0]
        if self._device.type != "cpu":
            args, kwargs = to_device((args, kwargs), self._device)
        if not self._flags:
            return self._predict(args, kwargs)
        with flags_kept():
            TorchFlags.current()._replace(**self._flags).install()
            return self._predict(args, kwargs)

    def _predict(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._signature is None:
            return self._model(*args, **kwargs)
        if names := self._signature.call.kwargs:
            args, kwargs = _by_name(args, kwargs, names, len(self._signature.call.args))
        tensors = self._signature.flatten(args, kwargs)
        if self._shapes:
            require_fit(self._shapes, tensors)
        if reason := why_outside(self._bounds, tensors):
            raise WrongCall(reason)
        return self._signature.fill_output(self._model(*tensors))

    def _open(self, artifact: Artifact, path: Path, settings: Settings) -> Forward:
        if not path.is_file():
            raise missing_file("model file", path)
        runtime = BY_KIND.get(artifact.kind)
        if runtime and (reason := runtime.why_unavailable(self._device.type)):
            raise Unavailable(f"{path} can't run here: {reason}")
        try:
            if runtime:
                run = runtime(path, Setup(self._device, settings.context.threads, artifact.recipe))
                if not any(knob.needs_hotlap for knob in settings.knobs):
                    return run
                model = torch_files.Loaded(run)
            elif artifact.kind == "pt2":
                program = torch_files.load_pt2(path)
                inputs = torch_files.program_inputs(program)
                self._shapes = list(map(torch_files.declared_shape, inputs))
                model = torch_files.Loaded(program.module())
            else:
                model = torch_files.Loaded(torch_files.load_torchscript(path, self._device))
        except HotlapError:
            raise
        except Exception as error:
            raise BadInput(f"{path} can't be loaded: {one_line(error)}") from None
        settings.context.has_private_weights = True
        settings.on_model(model)
        # Not inference mode: its tensors would fail in the caller's later in-place operations.
        return torch.no_grad()(model.__call__)


def _by_name(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: Mapping[str, Any], positional: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For a model tuned on dict batches, accept the batch itself, or its values in order."""
    args, extra = args[:positional], args[positional:]
    if len(extra) == 1 and isinstance(extra[0], Mapping):
        kwargs = {**extra[0], **kwargs}
    elif len(extra) <= len(names):
        kwargs = {**dict(zip(names, extra, strict=False)), **kwargs}
    return args, {key: value for key, value in kwargs.items() if key != LABELS or key in names}
