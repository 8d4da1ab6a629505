"""Computing once what all the beams of a prompt have in common.

`generate` repeats each prompt for its beams, or for the sequences that it is to sample. They stay
the same until the first new token, and in an encoder-decoder their cross-attention's keys and
values stay the same to the end. Beams only ever change places with those of their own prompt.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from hotlap.generation.caches import cache_in, halves_of, is_plain
from hotlap.generation.hooks import Decoding
from hotlap.generation.ranking import as_scores
from hotlap.generation.wrapping import wrapping
from hotlap.pytorch.calls import Forward, has_hooks
from hotlap.pytorch.tensors import map_tensors, tensors_in

# From this length on, moving only what follows the prompt beats copying all of the cache.
_LONG_PROMPT = 16


class Repeated(torch.Tensor):
    """Keys or values in which each row is there `copies` times. Attention reads each once."""

    copies: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            run = _attention if func is F.scaled_dot_product_attention else func
            return run(*args, **kwargs or {})


def copies_in(decoding: Decoding) -> int:
    return int(max(decoding.config.num_beams, decoding.config.num_return_sequences))


def obstacle(decoding: Decoding) -> str:
    config, cache, model = decoding.config, cache_in(decoding.kwargs), decoding.model
    if copies_in(decoding) == 1 or decoding.kind == "drafts":
        return "each prompt has one sequence"
    if not is_plain(cache) or cache.get_seq_length() or hasattr(model, "_reorder_cache"):
        return "the decoding doesn't begin with an empty, plain cache"
    if config.output_attentions or config.output_hidden_states or config.prefill_chunk_size:
        return "the job asks for attentions, hidden states or a prompt in chunks"
    if any(part.training or has_hooks(part) for part in model.modules()):
        return "the model is in training mode, or has hooks"
    # Where an expert takes only so many tokens, the rows affect each other.
    if getattr(model.config, "expert_capacity", None) or hasattr(model.config, "moe_token_dropout"):
        return "the model's experts have a capacity"
    rows, copies = len(decoding.input_ids), copies_in(decoding)
    # Positions in an image have the axis first, and only then the row.
    has_axes = getattr(decoding.kwargs.get("position_ids"), "ndim", 2) != 2
    for tensor in tensors_in((decoding.input_ids, decoding.kwargs)):
        if has_axes or tensor.shape[:1] != (rows,) or not _repeats(tensor, copies):
            return "an input doesn't have the same row for each of a prompt's sequences"
    return ""


def decode_sharing(decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
    model, copies, cache = decoding.model, copies_in(decoding), cache_in(decoding.kwargs)
    own, *crossing = halves_of(cache)
    is_first = True

    def call(plain: Forward, inputs: dict[str, Any]) -> Any:
        nonlocal is_first
        is_prompt, is_first, rows = is_first, False, len(decoding.input_ids)
        if not is_prompt or any(each.shape[:1] != (rows,) for each in tensors_in(inputs)):
            return plain(**inputs)
        output = plain(**map_tensors(lambda tensor: tensor[::copies].contiguous(), inputs))
        if (made := cache_in(output)) is not None:
            made.batch_repeat_interleave(copies)
        is_long = own.get_seq_length() >= _LONG_PROMPT
        if made is cache and is_long and not any(layer.is_sliding for layer in own.layers):
            own.reorder_cache = partial(_reorder_after, own.get_seq_length(), own.layers)
        for half in crossing if made is cache else ():
            _change(half, lambda tensor: _as_repeated(tensor, copies))
            half.reorder_cache = lambda _: None
        output["logits"] = output["logits"].repeat_interleave(copies, 0)
        return output

    config, processors = decoding.config, decoding.processors
    if decoding.kind == "beams" and not (config.do_sample or config.output_scores):
        decoding = replace(decoding, processors=type(processors)([*processors, as_scores]))
    try:
        with wrapping(model, call):
            return run(decoding)
    finally:
        vars(own).pop("reorder_cache", None)
        for half in crossing:
            vars(half).pop("reorder_cache", None)
            _change(half, lambda tensor: tensor.as_subclass(torch.Tensor))


def _repeats(tensor: torch.Tensor, copies: int) -> bool:
    groups = tensor.unflatten(0, (-1, copies))
    return groups.equal(groups[:, :1].expand_as(groups))


@torch.inference_mode()
def _reorder_after(prompt_length: int, layers: list[Any], beams: torch.Tensor) -> None:
    for layer in layers:
        for tensor in (layer.keys, layer.values) if layer.keys is not None else ():
            new = tensor[..., prompt_length:, :]
            new.copy_(new.index_select(0, beams.to(new.device)))


def _change(cache: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for layer in cache.layers:
        if layer.keys is not None:
            layer.keys, layer.values = change(layer.keys), change(layer.values)


def _as_repeated(tensor: torch.Tensor, copies: int) -> Repeated:
    repeated = tensor.as_subclass(Repeated)
    repeated.copies = copies
    return repeated


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *more: Any, **options: Any
) -> torch.Tensor:
    """A prompt's beams attend as if they were several tokens of one sequence."""
    copies = getattr(key, "copies", 0)
    is_one_token = query.ndim == 4 and query.shape[2] == 1 and len(query) == len(key)
    is_usual = not (more or options.get("is_causal") or options.get("dropout_p"))
    is_fit = is_one_token and is_usual and (attn_mask is None or attn_mask.ndim == 4)
    if not (is_fit and copies and getattr(value, "copies", 0) == copies):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *more, **options)

    def folded(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1, copies, tensor.shape[1], tensor.shape[3]).transpose(1, 2)

    if attn_mask is not None and len(attn_mask) > 1:
        attn_mask = folded(attn_mask)
    shared = key[::copies], value[::copies]
    result = F.scaled_dot_product_attention(folded(query), *shared, attn_mask, **options)
    return result.transpose(1, 2).reshape(len(query), query.shape[1], 1, -1)
