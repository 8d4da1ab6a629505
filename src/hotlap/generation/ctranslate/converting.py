"""A model in memory as a CTranslate2 model, converted once and kept between runs.

The engine's tokens are the ids written as numbers, so no tokenizer is needed.
"""

import copy
import importlib.metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from hotlap.engines import shelf
from hotlap.engines.own_code import runs_own_code
from hotlap.errors import one_line
from hotlap.generation.ctranslate.decoders import Decoder, open_decoder, vocabulary_of
from hotlap.generation.ctranslate.requests import Refused

_KNOWN_CODE = ("transformers.", "torch.nn.")
# In the mean log probability of a token. int8 is only asked to be the same model.
_PROBE_BOUNDS = {"float32": 5e-4, "int8": 2.0}


def why_unconvertible(model: Any) -> str:
    """The converter reads weights by name, and would miss an adapter or a layer of the user's."""
    for name, part in model.named_modules():
        is_replaced = "forward" in vars(part) or runs_own_code(part)
        if is_replaced or not type(part).__module__.startswith(_KNOWN_CODE):
            return f"{name or 'the model'} runs other code than that of transformers"
    if any(each.device.type != "cpu" for each in model.parameters()):
        return "it is not on the CPU"
    return ""


def converted(model: Any, model_digest: str, precision: str, scratch: Path) -> Decoder:
    def make(folder: Path) -> None:
        with torch.inference_mode(False), torch.no_grad():
            _write(_float_copy(model), precision, folder)
            error = open_decoder(model, folder).error_against(_float_copy(model))
        if not error <= _PROBE_BOUNDS[precision]:
            raise Refused(f"CTranslate2's form of it computes something else (off by {error:.2g})")

    versions = map(importlib.metadata.version, ("ctranslate2", "transformers"))
    code = sorted(Path(__file__).parent.glob("*.py"))
    key = shelf.digest([model_digest, precision, *versions, *code])
    try:
        return shelf.loaded(key, make, lambda folder: open_decoder(model, folder), scratch)
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"CTranslate2 can't convert it: {one_line(error)}") from None


def _float_copy(model: Any) -> Any:
    """Free of what knobs do to it. The converter deletes layers, and quantizes in place."""
    return copy.deepcopy(model).float()


def _write(model: Any, precision: str, folder: Path) -> None:
    from ctranslate2.converters import transformers as converters

    config = model.config
    loader = converters._MODEL_LOADERS.get(type(config).__name__)
    if loader is None or loader.architecture_name != type(model).__name__:
        raise Refused(f"CTranslate2 has no converter for {type(model).__name__}")
    if config.is_encoder_decoder and not hasattr(config, "normalize_before"):
        config.normalize_before = hasattr(model.get_encoder(), "layer_norm")
    names = vocabulary_of(model)
    tokenizer = SimpleNamespace(
        **dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"], names[0]),
        unk_token_id=0,
        chat_template=None,
        convert_ids_to_tokens=lambda _: names[0],
    )
    # It collects garbage after each layer, which takes longer than all the rest.
    with patch.object(converters, "gc", SimpleNamespace(collect=int)):
        spec = loader.get_model_spec(model)
    loader.set_config(spec.config, model, tokenizer)
    loader.set_vocabulary(spec, names)
    if hasattr(spec.config, "decoder_start_token"):
        spec.config.decoder_start_token = None  # each request has its own
    if epsilon := getattr(config, "layer_norm_epsilon", None):
        spec.config.add_attribute("layer_norm_epsilon", epsilon)
    spec.validate()
    spec.optimize(quantization=precision)
    spec.save(str(folder))
