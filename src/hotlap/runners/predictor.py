"""A saved inference model, loaded and ready to call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from hotlap.data.batches import LABELS, Call, to_device
from hotlap.engines import torch_files
from hotlap.engines.runtimes import BY_KIND
from hotlap.engines.session import Setup
from hotlap.engines.shapes import require_fit
from hotlap.engines.signature import Signature, WrongCall
from hotlap.engines.size_bounds import why_outside
from hotlap.errors import BadInput, HotlapError, Unavailable, missing_file, one_line
from hotlap.knobs.settings import Settings
from hotlap.pytorch.calls import Forward
from hotlap.results.models import Artifact
from hotlap.runners.arguments import as_exported
from hotlap.runners.stored_recipe import StoredRecipe


class Predictor:
    """Call it as the model was called. Torch's global settings change only during a call."""

    def __init__(self, artifact: Artifact, folder: Path, compiled: bool = True) -> None:
        """`compiled=False` skips compiling, to check the file itself quickly."""
        self._artifact, self._recipe = artifact, StoredRecipe(artifact, folder, compiled)
        self._device, self._flags = self._recipe.device, self._recipe.flags
        self._signature = Signature.from_json(artifact.signature) if artifact.signature else None
        self._shapes, self._bounds = artifact.shapes, tuple(artifact.bounds)
        with self._recipe.in_force():
            path = folder / Path(artifact.file).name
            self._model = self._open(artifact, path, self._recipe.settings)
        signature, is_plain = self._signature, not (self._flags or self._shapes or self._bounds)
        self._is_direct = (
            is_plain and self._device.type == "cpu" and signature and signature.is_one_to_one
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The usual case has a short cut, since a small model's whole call is microseconds.
        if self._is_direct and len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor:
            return self._model(args[0])[0]
        args, kwargs = self._on_device(args, kwargs)
        if not self._flags:
            return self._predict(args, kwargs)
        with self._recipe.in_force():
            return self._predict(args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        """That of the model's weights, whatever its engine computes in."""
        if not isinstance(dtype := vars(torch).get(self._artifact.dtype), torch.dtype):
            raise AttributeError("this run doesn't say what dtype its model has")
        return dtype

    @property
    def training(self) -> bool:
        return False

    def eval(self) -> Self:
        return self.train(False)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise BadInput("a saved model is for inference, and can't be put in training mode")
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        if not self._is_as_asked(args, kwargs):
            kept = " ".join(filter(None, [self._artifact.device, self._artifact.dtype]))
            raise BadInput(
                f"this model was saved for {kept}, and can't be moved or cast: "
                "tune it again with the device and the dtype that you want"
            )
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | torch.device | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def _is_as_asked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        own = self._device
        is_there = device is None or (
            device.type == own.type and device.index in (None, own.index or 0)
        )
        return is_there and dtype in (None, getattr(self, "dtype", None))

    def _on_device(self, args: Any, kwargs: Any) -> Any:
        device = self.device
        return (args, kwargs) if device.type == "cpu" else to_device((args, kwargs), device)

    def _predict(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._signature is None:
            return self._model(*args, **kwargs)
        exported = self._signature.call
        if exported.kwargs or len(args) != len(exported.args) or kwargs:
            args, kwargs = self._as_exported(exported, args, kwargs)
        tensors = self._signature.flatten(args, kwargs)
        if self._shapes:
            require_fit(self._shapes, tensors)
        if reason := why_outside(self._bounds, tensors):
            raise WrongCall(reason)
        return self._signature.fill_output(self._model(*tensors))

    def _as_exported(self, exported: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """A model that was tuned on dict batches also takes the batch, or its values in order."""
        names, count, arguments = [*exported.kwargs], len(exported.args), self._artifact.arguments
        extra, is_hf = args[count:], self._artifact.pretrained is not None
        in_batch = dict(zip(names, extra, strict=False))
        if names and len(extra) == 1 and isinstance(extra[0], Mapping):
            args, kwargs = args[:count], {**extra[0], **kwargs}
        elif len(extra) <= len(names) and (not arguments or {*names} <= {*in_batch, *kwargs}):
            own = arguments.positional[count : len(args)] if arguments else []
            is_meant = arguments and {*own} <= {*names, *arguments.fillers}
            if is_hf and is_meant and len(own) == len(extra) and own != [*in_batch]:
                raise BadInput(
                    f"give these arguments by name: the model takes them as {', '.join(own)}, "
                    f"and its batches had them as {', '.join(in_batch)}"
                )
            args, kwargs = args[:count], in_batch | kwargs
        if (names or is_hf) and LABELS not in names:
            kwargs = {key: value for key, value in kwargs.items() if key != LABELS}
        call = Call(args, kwargs)
        return as_exported(arguments, exported, call) if arguments else call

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
