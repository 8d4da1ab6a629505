"""Cheaper forms of the logits processors that only ban tokens.

Those of transformers search the whole vocabulary for their few tokens at every step.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

# For each kind, the tokens that it bans after a sequence of some length, or None.
_BANS: dict[str, Callable[[Any, int], Any]] = {
    "SuppressTokensLogitsProcessor": lambda it, _: it.suppress_tokens,
    "SuppressTokensAtBeginLogitsProcessor": lambda it, length: (
        it.begin_suppress_tokens if length == it.begin_index else None
    ),
    "MinLengthLogitsProcessor": lambda it, length: (
        it.eos_token_id if length < it.min_length else None
    ),
    "MinNewTokensLengthLogitsProcessor": lambda it, length: (
        it.eos_token_id if length - it.prompt_length_to_skip < it.min_new_tokens else None
    ),
}


class _Banning:
    def __init__(self, processor: Any) -> None:
        self._processor, self._bans = processor, _BANS[type(processor).__name__]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (tokens := self._bans(self._processor, input_ids.shape[-1])) is None:
            return scores.clone()
        tokens = tokens.to(scores.device, torch.long).flatten()
        return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -math.inf)


def cheaper(processors: Any) -> Any:
    def is_known(kind: type) -> bool:
        return kind.__module__.startswith("transformers.") and kind.__name__ in _BANS

    return type(processors)(_Banning(p) if is_known(type(p)) else p for p in processors)
