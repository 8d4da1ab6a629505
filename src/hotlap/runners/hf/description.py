"""A model's classes and configs as plain data, from which only transformers' own are made again."""

import importlib
import importlib.util
import json
import re
import sys
from typing import Any

from torch import nn

from hotlap.errors import BadInput, Unavailable, not_installed
from hotlap.results.models import Pretrained

_OWN_MODULE = re.compile(r"transformers(\.models\.\w+)?\.(modeling|configuration)_\w+", re.ASCII)
# Any other name for these may be that of a kernel to download.
_BUILT_IN = ("eager", "sdpa", "flex_attention")
_NAMES_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation.*")


def config_in(model: nn.Module) -> Any:
    """None unless it is a model of transformers, or holds just one as its child."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    parts = [model] if isinstance(model, kind) else model.children()
    found = [part.config for part in parts if isinstance(part, kind)]
    return found[0] if len(found) == 1 else None


def describe(model: nn.Module, output: object = None) -> Pretrained | None:
    if (config := config_in(model)) is None:
        return None
    generation = getattr(model, "generation_config", None) if _name_of(type(model)) else None
    return Pretrained(
        model_class=_name_of(type(model)),
        config_class=next(filter(None, map(_name_of, type(config).__mro__))),
        output_class=_name_of(type(output)),
        config=json.dumps(config.to_dict(), default=str),
        generation_config=generation.to_json_string(use_diff=False) if generation else "",
        attention=config._attn_implementation or "",
    )


def config_of(pretrained: Pretrained) -> Any:
    fields = json.loads(pretrained.config, object_hook=_without_code)
    kind = class_named(pretrained.config_class, "configuration_utils.PretrainedConfig")
    config = kind.from_dict(fields)
    if pretrained.attention in _BUILT_IN:
        config._attn_implementation = pretrained.attention
    return config


def class_named(name: str, base: str) -> Any:
    """`base` is the class that it must derive from, by its place in transformers."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable(f"this is a Hugging Face model: {not_installed('transformers', 'hf')}")
    kind = _imported(name) if _OWN_MODULE.fullmatch(name.rpartition(".")[0]) else None
    if not (isinstance(kind, type) and issubclass(kind, _imported(f"transformers.{base}"))):
        raise BadInput(f"the run names {name!r}, which the installed transformers doesn't have")
    return kind


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError:
        return None


def _name_of(kind: type) -> str:
    is_own = _OWN_MODULE.fullmatch(kind.__module__)
    return f"{kind.__module__}.{kind.__qualname__}" if is_own else ""


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not _NAMES_CODE.fullmatch(key)}
