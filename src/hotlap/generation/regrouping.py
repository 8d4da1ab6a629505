"""Whether a model gives the same results when its tokens are divided among calls in another way."""

from collections.abc import Mapping
from typing import Any

from hotlap.engines.own_code import runs_own_code
from hotlap.generation.caches import CACHE_NAMES, cache_in, is_plain
from hotlap.pytorch.calls import has_hooks

_UNDERSTOOD = {
    *("input_ids", "attention_mask", "position_ids", *CACHE_NAMES),
    *("use_cache", "return_dict", "logits_to_keep"),
}
_FOR_A_DECODER = {"encoder_outputs", "decoder_input_ids", "decoder_attention_mask"}


def is_unset(name: str, value: object) -> bool:
    """Whether an argument is as good as left out. False is not: `is_causal` is true unless said."""
    is_off_unless_said = name.startswith(("output_", "return_")) or name == "synced_gpus"
    return value is None or (value is False and is_off_unless_said)


def model_obstacle(model: Any) -> str:
    for part in model.modules():
        if part.training:
            return "the model is in training mode"
        if has_hooks(part):
            return "the model has hooks, which would see other tokens at each call"
        if runs_own_code(part):
            return "a layer runs the job's own code, which would see other tokens at each call"
        rope = str(vars(part).get("rope_type"))
        if "dynamic" in rope or "longrope" in rope:
            return "the model's rotary positions depend on the length of each call"
        if "expert_capacity" in vars(part):
            return "the model's experts take a limited number of tokens at each call"
    return ""


def call_obstacle(model: Any, inputs: Mapping[str, Any]) -> str:
    understood = _UNDERSTOOD | _FOR_A_DECODER if model.config.is_encoder_decoder else _UNDERSTOOD
    for name, value in inputs.items():
        if name not in understood and not is_unset(name, value):
            return f"the model is given {name}"
        is_per_token = name.endswith(("_ids", "_mask")) and value is not None
        if is_per_token and getattr(value, "ndim", None) != 2:
            return f"{name} is not a matrix"
    if not isinstance(inputs.get("logits_to_keep", 0), int):
        return "logits_to_keep is not a number"
    if model.config.output_attentions or model.config.output_hidden_states:
        return "the model returns attentions or hidden states"
    if (cache := cache_in(inputs)) is not None and not is_plain(cache):
        return "the model has no plain cache of keys and values"
    return ""
