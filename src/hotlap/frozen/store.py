"""The results that are kept, one for each sample, within a limit on memory."""

import os
from collections.abc import Sequence

import torch

from hotlap.errors import BadInput
from hotlap.machine import limits

LIMIT_VARIABLE = "HOTLAP_FROZEN_CACHE_MB"
_SHARE_OF_FREE = 0.25
# What Python and PyTorch need for an entry, besides its values.
_ENTRY_BYTES = 700


def memory_limit() -> int:
    if (given := os.environ.get(LIMIT_VARIABLE)) is None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return int(_SHARE_OF_FREE * limits.free_memory() / ranks)
    if not given.isdecimal():
        raise BadInput(f"{LIMIT_VARIABLE} takes a whole number of megabytes, not {given!r}")
    return int(given) * 2**20


class Store:
    """It evicts nothing: under shuffling, what it has is as likely to come again as what is new."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.clear()

    def clear(self) -> None:
        self._rows: dict[bytes, torch.Tensor] = {}
        # The digests of the inputs that those came from.
        self.inputs: set[bytes] = set()
        self.bytes, self.is_full = 0, False

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, keys: Sequence[bytes]) -> torch.Tensor | None:
        """A new tensor with the samples in its second dimension, if all are here."""
        try:
            return torch.stack([self._rows[key] for key in keys], dim=1)
        except KeyError:
            return None

    def put(self, keys: Sequence[bytes], values: torch.Tensor) -> bool:
        """Copies, so that whatever the job does to its own tensor later is harmless."""
        size = values.nbytes // len(keys) + _ENTRY_BYTES
        for index, key in enumerate(keys):
            if key not in self._rows:
                if self.bytes + size > self.limit:
                    self.is_full = True
                    return False
                self._rows[key] = values[:, index].to("cpu", copy=True)
                self.bytes += size
        return True
