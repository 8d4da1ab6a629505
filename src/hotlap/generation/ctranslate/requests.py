"""A decoding in the terms of CTranslate2, where that engine would do the same.

It is read from the logits processors and stopping criteria that `generate` has built, and not
from its options, so that an option which is unknown here can't be ignored.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from hotlap.generation.caches import CACHE_NAMES
from hotlap.generation.hooks import Decoding
from hotlap.generation.regrouping import is_unset

# Arguments that say nothing of what is computed.
_BOOKKEEPING = {"use_cache", "logits_to_keep", "cache_position", "encoder_outputs", "streamer"}
_PLAIN_CACHES = ("DynamicCache", "EncoderDecoderCache", "StaticCache")
# Beyond these, a model attends in ways that the probe of its conversion has not seen.
_LIMITS = ("max_position_embeddings", "original_max_position_embeddings", "sliding_window")


class Refused(Exception):
    """The engine would decode this in another way."""


@dataclass
class Request:
    # Without padding, and once for each text that is wanted.
    prompts: list[list[int]]
    most_tokens: int
    end_tokens: list[int] = field(default_factory=list)
    fewest_tokens: int = 0
    beams: int = 1
    returned_beams: int = 1
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppressed: list[int] = field(default_factory=list)
    suppressed_at_first: list[int] = field(default_factory=list)
    forced_first: int | None = None
    forced_last: int | None = None
    is_scored: bool = False
    samples: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    # Stopping criteria that only Python can evaluate.
    criteria: list[Any] = field(default_factory=list)
    streamer: Any = None

    @property
    def is_watched(self) -> bool:
        return bool(self.criteria) or self.streamer is not None


def request_for(decoding: Decoding, is_exact: bool) -> Request:
    """Unless `is_exact`, the engine's own beam search may stand in for that of transformers."""
    config, length = decoding.config, decoding.input_ids.shape[1]
    _require(decoding.kind != "drafts", "assisted decoding")
    _require(not config.return_dict_in_generate, "return_dict_in_generate")
    _require(not (config.output_attentions or config.output_hidden_states), "further outputs")
    _require(not decoding.model.training, "a model in training mode")
    _check_arguments(decoding)
    request = Request(_prompts(decoding), config.max_length - length, samples=config.do_sample)
    request.streamer = decoding.kwargs.get("streamer")
    for criterion in decoding.stopping:
        _read_criterion(request, criterion, length)
    _require(request.most_tokens > 0 and bool(request.end_tokens), "decoding with no end token")
    limit = min(getattr(decoding.model.config, name, None) or math.inf for name in _LIMITS)
    _require(length + request.most_tokens <= limit, "so many tokens for this model")
    for processor in decoding.processors:
        _read_processor(request, processor, decoding)
    if decoding.kind == "beams":
        _read_beams(request, decoding, is_exact)
    _require(
        not request.is_watched or (len(request.prompts), request.beams) == (1, 1),
        "a streamer or stopping criteria for several sequences",
    )
    return request


def _require(holds: object, what: str) -> None:
    if not holds:
        raise Refused(f"CTranslate2 can't honour {what}")


def _check_arguments(decoding: Decoding) -> None:
    for name, value in decoding.kwargs.items():
        if name in CACHE_NAMES and value is not None:
            is_own = not getattr(value, "_is_user_defined", False) and not value.get_seq_length()
            _require(is_own and type(value).__name__ in _PLAIN_CACHES, "a cache of the caller's")
        elif name == "decoder_attention_mask":
            _require(value is None or value.all(), "padding in the decoder's prompt")
        elif name not in (*_BOOKKEEPING, "attention_mask", "position_ids", "input_features"):
            _require(is_unset(name, value), name)


def _prompts(decoding: Decoding) -> list[list[int]]:
    ids, mask = decoding.input_ids, decoding.kwargs.get("attention_mask")
    if mask is None or decoding.model.config.is_encoder_decoder:
        mask = torch.ones_like(ids)
    _require(mask.shape == ids.shape and ids.shape[1], "a mask that is longer than the prompt")
    real = mask.bool()
    _require(real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all(), "padding on the right")
    if (positions := decoding.kwargs.get("position_ids")) is not None:
        is_counted = positions.shape[-1:] == ids.shape[-1:] and positions.ndim == 2
        _require(is_counted and (positions == real.cumsum(1) - 1)[real].all(), "position_ids")
    return [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]


def _kind(thing: object) -> str:
    """A user's subclass may do anything, whatever its name."""
    kind = type(thing)
    return kind.__name__ if kind.__module__.startswith("transformers.") else f"your {kind.__name__}"


def _read_criterion(request: Request, criterion: Any, length: int) -> None:
    if _kind(criterion) == "MaxLengthCriteria":
        request.most_tokens = min(request.most_tokens, criterion.max_length - length)
    elif _kind(criterion) == "EosTokenCriteria":
        request.end_tokens += criterion.eos_token_id.tolist()
    else:
        request.criteria.append(criterion)


def _read_processor(request: Request, processor: Any, decoding: Decoding) -> None:
    length, kind = decoding.input_ids.shape[1], _kind(processor)
    is_whisper = decoding.model.config.model_type == "whisper"
    # The engine looks only at the tokens that it made, and these also at the prompt.
    has_no_prompt = decoding.model.config.is_encoder_decoder and length == 1

    def at_least(count: int) -> None:
        ends = sorted(processor.eos_token_id.tolist()) == sorted(request.end_tokens)
        _require(ends and not is_whisper, kind)
        request.fewest_tokens = max(request.fewest_tokens, min(count, request.most_tokens))

    def setting(name: str, value: Any, holds: object) -> None:
        _require(holds, kind)
        setattr(request, name, value)

    is_first_warper = (request.temperature, request.top_k, request.top_p) == (1.0, 0, 1.0)
    is_warper = kind.endswith("Warper")
    _require(request.samples if is_warper else is_first_warper, kind)
    if kind == "MinLengthLogitsProcessor":
        at_least(processor.min_length - length)
    elif kind == "MinNewTokensLengthLogitsProcessor":
        at_least(processor.min_new_tokens + processor.prompt_length_to_skip - length)
    elif kind == "NoRepeatNGramLogitsProcessor":
        size = processor.ngram_size
        setting("no_repeat_ngram_size", size, has_no_prompt and size > 1)
    elif kind == "SuppressTokensLogitsProcessor":
        request.suppressed += processor.suppress_tokens.tolist()
    elif kind == "SuppressTokensAtBeginLogitsProcessor":
        is_at_first = is_whisper and processor.begin_index == length
        setting("suppressed_at_first", processor.begin_suppress_tokens.tolist(), is_at_first)
    elif kind == "ForcedBOSTokenLogitsProcessor":
        setting("forced_first", processor.bos_token_id, has_no_prompt and not is_whisper)
    elif kind == "ForcedEOSTokenLogitsProcessor":
        is_at_end = processor.max_length - length == request.most_tokens and not request.is_watched
        forced = processor.eos_token_id.tolist()
        _require(is_at_end and len(forced) == 1, kind)
        request.forced_last = forced[0]
    elif kind == "TemperatureLogitsWarper":
        setting("temperature", processor.temperature, is_first_warper)
    elif kind == "TopKLogitsWarper":
        setting("top_k", processor.top_k, not request.top_k and request.top_p == 1)
    elif kind == "TopPLogitsWarper":
        is_usual = request.top_p == 1 and processor.min_tokens_to_keep == 1 and not is_whisper
        setting("top_p", processor.top_p, is_usual and processor.top_p > 0)
    else:
        _require(False, kind)


def _read_beams(request: Request, decoding: Decoding, is_exact: bool) -> None:
    config = decoding.config
    _require(not request.samples, "sampling with beams")
    if is_exact:
        # Once it has banned a token, the engine scales the rest up to 1, and transformers doesn't.
        _require(not decoding.processors, "beams with banned or forced tokens, exactly")
        _require(config.early_stopping is True, "beams without early_stopping=True, exactly")
        _require(config.length_penalty and len(request.end_tokens) == 1, "these beams, exactly")
    request.beams, request.returned_beams = config.num_beams, config.num_return_sequences
    request.length_penalty = config.length_penalty
    request.prompts = request.prompts[:: config.num_beams]
