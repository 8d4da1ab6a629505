"""What the knobs share that change a DataLoader's arguments."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from hotlap.data.sources import reconfigured
from hotlap.knobs.base import NO_EFFECT, Knob
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value


class LoaderSetting(Knob):
    why_no_opportunity = "the step hardly waits for data"
    _changed = False

    def settings(self, loader: DataLoader[Any]) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        return None if situation.has_loader else f"{cls.name} needs a DataLoader or a Dataset"

    def on_loader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not isinstance(loader, DataLoader):
            return loader
        settings = self.settings(loader)
        changed = reconfigured(loader, **settings)
        self._changed |= any(getattr(loader, key) != getattr(changed, key) for key in settings)
        return changed

    def described(self, effect: str) -> str:
        return effect if self._changed else f"{NO_EFFECT}the loader was already set so"
