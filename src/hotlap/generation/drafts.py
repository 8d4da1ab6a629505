"""Running guessed tokens through the model together with the real one.

`generate` keeps its own loop, and still asks for one token's logits at a time. Where the token that
it chose is the one that was guessed, they are there already. So sampling, logits processors,
streamers and stopping criteria all see what they would have seen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from hotlap.generation import regrouping
from hotlap.generation.caches import cache_in, halves_of, is_plain
from hotlap.generation.hooks import Decoding
from hotlap.generation.lookup import HitRates, Lookup
from hotlap.generation.wrapping import wrapping
from hotlap.pytorch.calls import Forward

# With the real tokens, in all the sequences together.
MOST_ROWS = 16


@dataclass
class Drafting:
    """What lasts from one decoding to the next. It holds no text."""

    rates: HitRates = field(default_factory=HitRates)
    tokens: int = 0
    passes: int = 0
    drafted: int = 0
    obstacle: str = ""


def decode_drafting(
    decoding: Decoding, run: Callable[[Decoding], Any], drafting: Drafting, cost: float
) -> Any:
    """`cost` is what a drafted token adds to a pass, as a share of it."""
    if obstacle := _obstacle(decoding):
        drafting.obstacle = obstacle
        return run(decoding)
    drafter = _Drafter(decoding, drafting, cost)
    try:
        with wrapping(decoding.model, drafter.call):
            return run(decoding)
    finally:
        drafter.drop_unused()


def _obstacle(decoding: Decoding) -> str:
    cache = cache_in(decoding.kwargs)
    if decoding.kind != "tokens":
        return "the job decodes with beams, or with drafts of its own"
    if cache is None or not decoding.kwargs.get("use_cache") or decoding.kwargs.get("synced_gpus"):
        return "the job decodes without a cache, or in step with other processes"
    if not is_plain(cache):
        return "the model has no plain cache of keys and values"
    if decoding.config.prefill_chunk_size:
        return "the job reads its prompts in chunks"
    if not getattr(decoding.model.config, "is_causal", True):
        return "the model's tokens see those after them"
    if 2 * len(decoding.input_ids) > MOST_ROWS:
        return "the batch is too large"
    if not decoding.input_ids.is_cpu and any(halves_of(cache)[0].is_sliding):
        return "on this device, generate trims a sliding window between the steps"
    return regrouping.model_obstacle(decoding.model)


class _Drafter:
    def __init__(self, decoding: Decoding, drafting: Drafting, cost: float) -> None:
        self._model, self._drafting, self._cost = decoding.model, drafting, cost
        self._cache = cache_in(decoding.kwargs)
        config = self._model.config.get_text_config(decoder=True)
        self._prefix = "decoder_" if self._model.config.is_encoder_decoder else ""
        self._lookups = [Lookup(row, drafting.rates) for row in decoding.input_ids.tolist()]
        # The last token is never run, and a draft mustn't reach positions that the model lacks.
        names = "max_position_embeddings", "max_target_positions"
        positions = [limit for name in names if (limit := getattr(config, name, None))]
        self._steps_left = decoding.config.max_length - decoding.input_ids.shape[1] - 1
        self._most_positions = min(positions, default=2**62)
        self._has_begun = False
        # The drafted tokens that are in the cache, each with the output that it led to.
        self._ahead: list[tuple[list[int], Any]] = []
        self._recording: list[Any] = []

    def call(self, forward: Forward, inputs: dict[str, Any]) -> Any:
        if cache_in(inputs) is not self._cache:  # a logits processor's own call
            return forward(**inputs)
        drafting, ids = self._drafting, inputs.get(f"{self._prefix}input_ids")
        if not self._has_begun or ids is None or ids.shape != (len(self._lookups), 1):
            self._has_begun = True
            self.drop_unused()
            return forward(**inputs)
        tokens = [token for (token,) in ids.tolist()]
        for lookup, token in zip(self._lookups, tokens, strict=True):
            lookup.append(token)
        drafting.tokens, self._steps_left = drafting.tokens + 1, self._steps_left - 1
        if self._ahead and self._ahead[0][0] == tokens:
            return self._ahead.pop(0)[1]
        self.drop_unused()
        drafting.passes += 1
        if not (draft := self._draft()):
            return forward(**inputs)
        if obstacle := regrouping.call_obstacle(self._model, inputs):
            drafting.obstacle = obstacle
            return forward(**inputs)
        return self._run(forward, inputs, draft)

    def drop_unused(self) -> None:
        if self._ahead or self._recording:
            self._cache.crop(-len(self._ahead))
        for layer in self._recording:
            layer.record_past = False
        self._ahead, self._recording = [], []

    def _draft(self) -> list[list[int]]:
        """A token for each sequence, at each position."""
        room = self._most_positions - self._cache.get_seq_length() - 1
        most = min(MOST_ROWS // len(self._lookups) - 1, self._steps_left, room)
        draft: list[list[int]] = []
        chance = 1.0
        for guesses in zip(*(lookup.guesses() for lookup in self._lookups), strict=False):
            for _, rate in guesses:
                chance *= rate
            if len(draft) >= most or chance < self._cost:
                break
            draft.append([token for token, _ in guesses])
        return draft

    def _run(self, forward: Forward, inputs: dict[str, Any], draft: list[list[int]]) -> Any:
        layers = halves_of(self._cache)[0].layers
        # A sliding window must keep what it would drop, until the draft is settled.
        self._recording = [each for each in layers if each.is_sliding and not each.record_past]
        for layer in self._recording:
            layer.record_past = True
        output = forward(**inputs | _extended(inputs, self._prefix, draft))
        first, *later = (
            type(output)(**{**output, "logits": one}) for one in output.logits.split(1, 1)
        )
        self._ahead = list(zip(draft, later, strict=True))
        self._drafting.drafted += len(draft)
        return first


def _extended(inputs: dict[str, Any], prefix: str, draft: list[list[int]]) -> dict[str, Any]:
    ids, count = inputs[f"{prefix}input_ids"], len(draft)
    longer: dict[str, Any] = {f"{prefix}input_ids": torch.cat([ids, ids.new_tensor(draft).T], 1)}
    if (mask := inputs.get(f"{prefix}attention_mask")) is not None:
        longer[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), count)], 1)
    if (positions := inputs.get("position_ids")) is not None:
        longer["position_ids"] = positions + torch.arange(count + 1, device=positions.device)
    if "logits_to_keep" in inputs:
        longer["logits_to_keep"] = 0
    return longer
