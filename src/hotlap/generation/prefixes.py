"""Starting a causal model's call from what its last one computed for the same first tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from hotlap.generation import regrouping
from hotlap.generation.caches import cache_in, is_plain
from hotlap.generation.facts import sequences_of
from hotlap.generation.hooks import Decoding
from hotlap.generation.wrapping import wrapping
from hotlap.pytorch.calls import Forward, autocast_dtype
from hotlap.pytorch.closeness import largest_value
from hotlap.pytorch.weight_watch import copy_on_write

_FEWEST_TOKENS = 4
# Without positions a model counts them in its own way, which may not be that of `generate`.
_UNSAID = -1
_MOST_LOGIT_BYTES = 2**29
# Of the largest logit, in units of the dtype's rounding, and for fp32.
_ROUNDINGS, _LEAST_BOUND = 8, 1e-3


@dataclass
class Tally:
    tokens: int = 0
    reused: int = 0
    obstacle: str = ""


@dataclass(frozen=True)
class _Kept:
    # The ids, the mask and the positions: 3 × sequences × tokens.
    tokens: torch.Tensor
    prompt_length: int
    layers: list[tuple[torch.Tensor, torch.Tensor]]
    # At every position, if the caller got them.
    logits: torch.Tensor | None
    autocast: torch.dtype | None
    cache_name: str
    cache_class: type


class Prefixes:
    """Of one model, for as long as its weights stay as they are. It keeps the last call alone."""

    def __init__(self, model: Any, tally: Tally) -> None:
        self._model, self._tally = model, tally
        self._kept: _Kept | None = None
        self._last_shared, self._is_checked = 0, False
        self._obstacle = regrouping.model_obstacle(model)

    def decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        prefills: list[_Kept | None] = []
        cache = cache_in(decoding.kwargs)

        def around(forward: Forward, inputs: dict[str, Any]) -> Any:
            if prefills and cache is not None:
                return forward(**inputs)
            output, kept = self._call(forward, inputs)
            prefills[:] = [kept]
            return output

        with wrapping(self._model, around):
            result = run(decoding)
        # The job's own processors might have edited the tokens.
        is_usual = all(type(p).__module__.startswith("transformers.") for p in decoding.processors)
        if decoding.kind == "tokens" and is_usual and prefills and prefills[0]:
            self._extend(prefills[0], sequences_of(result), cache)
        return result

    def call(self, forward: Forward, inputs: dict[str, Any]) -> Any:
        return self._call(forward, inputs)[0]

    def _call(self, forward: Forward, inputs: dict[str, Any]) -> tuple[Any, _Kept | None]:
        if obstacle := self._obstacle or _obstacle(self._model, inputs):
            self._tally.obstacle = obstacle
            return forward(**inputs), None
        tokens, kept = _tokens(inputs), self._kept
        autocast = autocast_dtype(tokens.device.type)
        has_all_logits = not inputs.get("logits_to_keep")
        shared = self._shared(kept, tokens, inputs) if kept and kept.autocast == autocast else 0
        if kept and shared and self._is_checked:
            output = self._continued(forward, inputs, kept, shared)
            self._tally.reused += shared * tokens.shape[1]
        else:
            output = forward(**inputs | {"use_cache": True})
            if kept and shared:
                self._check(forward, inputs, kept, shared, output.logits)
        self._tally.tokens += tokens[0].numel()
        layers, logits = _layers(cache := cache_in(output), tokens), output.logits
        is_small = has_all_logits and logits.nbytes <= _MOST_LOGIT_BYTES
        logits = copy_on_write(logits) if is_small else None
        kept = None
        if layers:
            name = next(name for name, each in output.items() if each is cache)
            kept = _Kept(tokens, tokens.shape[2], layers, logits, autocast, name, type(cache))
        self._kept = kept
        if not _wants_cache(self._model, inputs):
            output = type(output)(**{name: v for name, v in output.items() if v is not cache})
        return output, kept

    def _extend(self, kept: _Kept, sequences: torch.Tensor, cache: Any) -> None:
        """With the tokens that were generated, since a chat's next prompt will have them."""
        ids, _, positions = kept.tokens
        if len(sequences) != len(ids) or not torch.equal(sequences[:, : ids.shape[1]], ids):
            return
        new = sequences[:, ids.shape[1] : -1]
        later = positions[:, -1:] + torch.arange(1, new.shape[1] + 1, device=ids.device)
        later = later.where(positions[:, -1:] != _UNSAID, _UNSAID)
        tokens = torch.cat([kept.tokens, torch.stack([new, torch.ones_like(new), later])], 2)
        if layers := _layers(cache, tokens):
            self._kept = replace(kept, tokens=tokens, layers=layers, logits=None)

    def _shared(self, kept: _Kept, tokens: torch.Tensor, inputs: dict[str, Any]) -> int:
        wanted, length = inputs.get("logits_to_keep"), tokens.shape[2]
        if tokens.shape[1] != kept.tokens.shape[1] or (not wanted and kept.logits is None):
            return 0
        most = min(length, kept.tokens.shape[2])
        is_same = (tokens[..., :most] == kept.tokens[..., :most]).flatten(0, 1).all(0)
        shared = int(is_same.cumprod(0).sum())
        # A trial repeats its prompts where the job would not, so a repeat must gain nothing.
        if shared == length == kept.prompt_length:
            shared = self._last_shared
        self._last_shared = shared = min(shared, length - (wanted or 1))
        return shared if shared >= _FEWEST_TOKENS else 0

    def _continued(self, forward: Forward, inputs: dict[str, Any], kept: _Kept, shared: int) -> Any:
        rest = inputs | {"use_cache": True}
        if (cache := cache_in(inputs)) is None:
            cache = rest[kept.cache_name] = kept.cache_class(config=self._model.config)
        for index, (keys, values) in enumerate(kept.layers):
            cache.update(keys[:, :, :shared], values[:, :, :shared], index)
        for name in ("input_ids", "position_ids"):
            if inputs.get(name) is not None:
                rest[name] = inputs[name][:, shared:]
        output = forward(**rest)
        if kept.logits is not None and not inputs.get("logits_to_keep"):
            output.logits = torch.cat([kept.logits[:, :shared], output.logits], 1)
        return output

    def _check(
        self, forward: Forward, inputs: dict[str, Any], kept: _Kept, shared: int, expected: Any
    ) -> None:
        """Not every model with `generate` is causal, or can take several tokens with a cache."""
        without_cache = {k: v for k, v in inputs.items() if v is not cache_in(inputs)}
        try:
            found = self._continued(forward, without_cache, kept, shared).logits
            gaps = (found - expected).abs().where(found != expected, 0).amax(2)
        except Exception:  # the job has its answer already
            gaps = None
        if gaps is not None:
            real = _tokens(inputs)[1, :, -gaps.shape[1] :]
            bound = max(_LEAST_BOUND, _ROUNDINGS * torch.finfo(expected.dtype).eps)
            self._is_checked = bool(
                gaps.where(real != 0, 0).max() <= bound * largest_value(expected)
            )
        if not self._is_checked:
            self._obstacle = "the model gives other logits when it continues from a cache"


def _obstacle(model: Any, inputs: dict[str, Any]) -> str:
    ids, mask, cache = inputs.get("input_ids"), inputs.get("attention_mask"), cache_in(inputs)
    if obstacle := regrouping.call_obstacle(model, inputs):
        return obstacle
    is_dict = (
        model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    )
    if type(ids) is not torch.Tensor or not ids.numel() or not is_dict:
        return "the model is given no token ids, or returns a tuple"
    if (cache is not None and cache.get_seq_length()) or (
        mask is not None and mask.shape != ids.shape
    ):
        return "the job keeps a cache of its own"
    if (positions := inputs.get("position_ids")) is not None:
        is_counted = (positions.diff() == 1) | (mask is not None and mask[:, :-1] == 0)
        if positions.shape[1] != ids.shape[1] or not is_counted.all():
            return "several texts are packed into a sequence"
    return ""


def _wants_cache(model: Any, inputs: dict[str, Any]) -> bool:
    asked = inputs.get("use_cache")
    return bool(getattr(model.config, "use_cache", True) if asked is None else asked)


def _tokens(inputs: dict[str, Any]) -> torch.Tensor:
    ids = inputs["input_ids"]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    mask = torch.ones_like(ids) if mask is None else mask != 0
    positions = torch.full_like(ids, _UNSAID) if positions is None else positions.expand_as(ids)
    return torch.stack([each.long() for each in (ids, mask, positions)])


def _layers(cache: Any, tokens: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """None of them unless each has every token, as a sliding window that is full has not."""
    if cache is None or not is_plain(cache):
        return []
    found = [(layer.keys, layer.values) for layer in cache.layers]
    if not all(keys is not None and keys.shape[::2] == tokens.shape[1:] for keys, _ in found):
        return []
    return [(copy_on_write(keys), copy_on_write(values)) for keys, values in found]
