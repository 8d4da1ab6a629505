"""Counting the new tokens that a job makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.generation import hooks
from hotlap.generation.facts import sequences_of
from hotlap.generation.hooks import Decoding, Generation


@dataclass
class Tally:
    # Without the padding after a text's end.
    tokens: float = 0
    # A round adds one token to each text of a batch.
    rounds: float = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Add what `generate` makes within the block."""

        def observe(generation: Generation, run: Callable[[], Any]) -> Any:
            with hooks.decoding_by(generation.model, self._decode):
                return run()

        with hooks.observing(observe):
            yield

    def _decode(self, decoding: Decoding, run: Callable[[Decoding], Any]) -> Any:
        result = run(decoding)
        ends = decoding.config.eos_token_id
        ends = ends.tolist() if isinstance(ends, torch.Tensor) else ends
        ends = set(ends) if isinstance(ends, list | tuple) else {ends}
        with torch._C.DisableTorchFunction():
            texts = [row[decoding.input_ids.shape[1] :] for row in sequences_of(result).tolist()]
        for text in texts:
            self.tokens += next((n for n, token in enumerate(text, 1) if token in ends), len(text))
        self.rounds += len(texts[0])
        return result
