"""A model's file in the place of the Hugging Face model, which does whatever the file can't."""

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from hotlap.data.batches import LABELS
from hotlap.engines.signature import Fields, WrongCall
from hotlap.errors import BadInput
from hotlap.results.models import Artifact
from hotlap.runners.hf.description import class_named, config_of
from hotlap.runners.hf.weights import load_model
from hotlap.runners.predictor import Predictor

# What can be had from the model without changing it. After anything else the file may be stale.
_READ_ONLY = frozenset(
    """base_model_prefix can_generate generate generation_config get_memory_footprint
    input_modalities main_input_name name_or_path named_parameters num_parameters
    output_modalities parameters save_pretrained""".split()  # noqa: SIM905
)
_NAMES_OF_CLASSES = ("id2label", "label2id")


def drop_in(artifact: Artifact, folder: Path) -> "DropIn":
    """Pipelines go by the name of a model's class."""
    assert artifact.pretrained
    name = artifact.pretrained.model_class.rpartition(".")[2]
    kind: type[DropIn] = type(name, (DropIn,), {}) if name.isidentifier() else DropIn
    return kind(artifact, folder)


class DropIn(Predictor):
    """transformers is imported, and the weights are read, only once something needs them."""

    def __init__(self, artifact: Artifact, folder: Path) -> None:
        assert artifact.pretrained
        self._pretrained, file = artifact.pretrained, Path(artifact.pretrained.weights).name
        self._weights = (folder / file).absolute() if file else None
        self._original: Any = None
        self._config: Any = None
        self._output_class: Any = None
        self._settings_seen: dict[str, Any] = {}
        self._parameters: list[torch.Tensor] = []
        self._versions = 0
        self._why_stale = ""
        self._warned: set[str] = set()
        super().__init__(artifact, folder)

    @property
    def config(self) -> Any:
        if self._config is None:
            self._config = config_of(self._pretrained)
            self._settings_seen = copy.deepcopy(self._settings())
        return self._config

    @property
    def device(self) -> torch.device:
        return self._original.device if self._why_stale else super().device  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        return self._original.dtype if self._why_stale else super().dtype  # type: ignore[no-any-return]

    @property
    def training(self) -> bool:
        return bool(self._why_stale and self._original.training)

    def train(self, mode: bool = True) -> Self:
        if self._why_stale or (mode and self._has_weights()):
            self._handed_over("train").train(mode)
            return self
        return super().train(mode)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        if self._why_stale or (self._has_weights() and not self._is_as_asked(args, kwargs)):
            self._handed_over("to").to(*args, **kwargs)
            return self
        return super().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Every pipeline asks for the map, which is no reason to read the weights.
        if name.startswith("_") or name in ("config", "hf_device_map"):
            raise AttributeError(name)
        if not self._has_weights():
            raise AttributeError(f"the saved model has no {name}: its run holds only its graph")
        found = getattr(self._model_itself(), name)
        if name not in _READ_ONLY:
            self._handed_over(name)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        elif name == "generation_config":
            self._model_itself().generation_config = value
        else:
            setattr(self._handed_over(name), name, value)
            self._config = self._original.config

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._from_file(args, dict(kwargs))
        except WrongCall as refusal:
            if not self._has_weights():
                raise
            self._warn(f"runs this call in plain PyTorch, as {refusal}")
        if len(args) == 1 and isinstance(batch := args[0], Mapping):
            args, kwargs = (), {**batch, **kwargs}
        model = self._model_itself()
        args, kwargs = self._on_device(args, kwargs)
        with self._completing_config():
            return model(*args, **kwargs)

    def _from_file(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._require_unchanged()
        exported = self._signature.call.kwargs if self._signature else {}
        if kwargs.get(LABELS) is not None and LABELS not in exported:
            if self._has_weights():
                raise WrongCall(f"the model was exported without {LABELS}, and so without a loss")
            self._warn(f"leaves {LABELS} out and computes no loss, as the exported model had none")
        has_fields = self._signature is not None and isinstance(self._signature.output, Fields)
        takes_it = has_fields and self._pretrained.model_class and "return_dict" not in exported
        as_dict = kwargs.pop("return_dict", None) if takes_it else None
        output = super().__call__(*args, **kwargs)
        if has_fields and self._pretrained.output_class and "transformers" in sys.modules:
            self._output_class = self._output_class or class_named(
                self._pretrained.output_class, "utils.generic.ModelOutput"
            )
            output = self._output_class(**output)
        return output if as_dict is None or as_dict else output.to_tuple()

    def _require_unchanged(self) -> None:
        if self._why_stale:
            raise WrongCall(self._why_stale)
        if self._config is not None and self._settings() != self._settings_seen:
            raise WrongCall("the config is no longer the one that the model was exported with")
        if self._versions != sum(each._version for each in self._parameters):
            raise WrongCall("the weights have changed")

    def _settings(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self._config).items() if k not in _NAMES_OF_CLASSES}

    @contextmanager
    def _completing_config(self) -> Iterator[Any]:
        """What a model itself writes in its config, such as `problem_type`, changes nothing."""
        config = self.config
        was_unchanged = self._settings() == self._settings_seen
        yield config
        if was_unchanged and self._settings() != self._settings_seen:
            self._settings_seen = copy.deepcopy(self._settings())

    def _has_weights(self) -> bool:
        if self._original is not None:
            return True
        return bool(self._weights and self._weights.is_file() and find_spec("transformers"))

    def _model_itself(self) -> Any:
        if self._original is None:
            if self._weights is None:
                raise BadInput("the saved model can't be changed: its run holds only its graph")
            with self._completing_config() as config:
                self._original = load_model(self._pretrained, config, self._weights, self._device)
            self._parameters = list(self._original.parameters())
            self._versions = sum(each._version for each in self._parameters)
        return self._original

    def _handed_over(self, name: str) -> Any:
        model = self._model_itself()
        self._why_stale = self._why_stale or f"the model may have been changed through .{name}"
        return model

    def _warn(self, message: str) -> None:
        kind = "".join(filter(str.isalpha, message))  # whatever the sizes in it
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"hotlap {message}", stacklevel=3)
