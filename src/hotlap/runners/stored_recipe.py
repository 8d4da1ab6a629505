"""The recipe that was saved with a model, made ready on the machine that loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hotlap.engines.runtimes import BY_KIND
from hotlap.errors import Unavailable
from hotlap.knobs import registry
from hotlap.knobs.base import Context, Role
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.machine import devices
from hotlap.machine.flags import TorchFlags, flags_kept
from hotlap.results.models import Artifact

# Loading is the caller's job once the model is a file.
NOT_STORED = ("batch_size", "workers", "prefetch", "pin_memory", "pipeline", "device")


def device_for(artifact: Artifact) -> torch.device:
    device = devices.parse_device(artifact.device)
    if absent := devices.why_absent(device, devices.device_counts()):
        raise Unavailable(f"this model was tuned for {device}, but {absent}")
    return device


class StoredRecipe:
    def __init__(self, artifact: Artifact, scratch: Path, compiled: bool = True) -> None:
        self.device = device_for(artifact)
        recipe = registry.resolve(artifact.recipe)
        for knob in registry.switched_on(recipe):
            if knob.role is Role.SERVING and artifact.kind != "safetensors":
                del recipe[knob.name]  # the file's engine gets these
        if not compiled:
            recipe.pop("compile", None)
        if reason := registry.why_unavailable(recipe, Situation.of_machine("infer", self.device)):
            raise Unavailable(reason)
        self.settings = Settings(recipe, Context("infer", self.device, scratch))
        with flags_kept():
            before = TorchFlags.current()
            self.settings.on_process()
            self._changed = {
                name: value
                for name, value in TorchFlags.current()._asdict().items()
                if value != getattr(before, name)
            }
        # Torch's global settings that a call needs. An engine has its own.
        self.flags = {} if artifact.kind in BY_KIND else self._changed

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with flags_kept():
            TorchFlags.current()._replace(**self._changed).install()
            yield
