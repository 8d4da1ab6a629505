"""What an attention mask lets each query see."""

from functools import cached_property, lru_cache

import numpy as np
import torch

from hotlap.deferred.grouping import Groups
from hotlap.deferred.nodes import RowMask, index_on

# A key whose bias is this far below the query's highest gets no weight, whatever its score.
_HIDING_GAP = 5e3


class Mask:
    """Its tensor is [samples, heads, queries, keys], of which any size may be one."""

    def __init__(self, tensor: torch.Tensor | None, keys: int) -> None:
        self.tensor, self._keys = tensor, keys

    @cached_property
    def visible(self) -> RowMask:
        """To any head, as [samples, queries, keys]. The first two sizes may be one."""
        by_head = self._by_head
        visible = by_head[:, 0] if by_head.shape[1] == 1 else np.asarray(by_head.any(1))
        return np.broadcast_to(visible, (*visible.shape[:2], self._keys))

    @cached_property
    def seen(self) -> RowMask:
        """By any query, as [samples, keys]."""
        return np.asarray(self.visible.any(1))

    def is_of(self, tensor: torch.Tensor | None, keys: int) -> bool:
        """Its own tensor is a copy on write, so the same memory still has the same values."""
        if tensor is None or self.tensor is None or tensor.requires_grad:
            return False
        ours, theirs = (
            (torch._C._data_address(t), t.storage_offset(), t.shape, t.stride(), t.dtype)  # type: ignore[attr-defined]
            for t in (self.tensor, tensor)
        )
        return ours == theirs and keys == self._keys

    @cached_property
    def blind(self) -> RowMask:
        """The queries from which it hides every key in some head, as [samples, queries]."""
        if self.tensor is None or self.tensor.dtype == torch.bool:
            return ~np.asarray(np.asarray(self._by_head.any(3)).all(1))
        return _on_host((self.tensor.amax(3) <= -_HIDING_GAP).any(1))

    @cached_property
    def is_plain(self) -> bool:
        """It says no more than which keys are visible, and the same to each head."""
        if self.tensor is None:
            return True
        by_head = self._by_head
        if self.tensor.requires_grad or (
            by_head.shape[1] > 1 and (by_head != by_head[:, :1]).any()
        ):
            return False
        return self.tensor.dtype == torch.bool or np.array_equal(
            _on_host(self.tensor == 0), by_head
        )

    def is_causal(self, queries: int) -> bool:
        if self.visible.shape[1] != queries or not self.is_plain:
            return False
        return bool((self.visible == _triangle(queries, self._keys)).all())

    def of_groups(self, grouping: Groups, device: torch.device) -> list[torch.Tensor | None]:
        if self.tensor is None or self.is_plain:
            shown = (each.visible for each in grouping.groups)
            return [None if each is None else index_on(device, each[:, None]) for each in shown]
        hidden = False if self.tensor.dtype == torch.bool else -torch.inf
        return [
            part.masked_fill(index_on(device, ~group.is_key[:, None, None]), hidden)
            for group, part in zip(grouping.groups, gathered(self.tensor, grouping), strict=True)
        ]

    @cached_property
    def _by_head(self) -> RowMask:
        if (mask := self.tensor) is None:
            return np.ones((1, 1, 1, 1), bool)
        if mask.dtype == torch.bool:
            return _on_host(mask)
        mask = mask.detach()
        lowest = (mask.amax(3, keepdim=True) - _HIDING_GAP).clamp_min(torch.finfo(mask.dtype).min)
        return ~_on_host(mask < lowest)


def gathered(tensor: torch.Tensor, grouping: Groups) -> list[torch.Tensor]:
    """Each group's part of a tensor that broadcasts to the scores."""
    groups, device = grouping.groups, tensor.device
    # Once for all groups, since backward makes a whole gradient for each cut.
    queries = 1 + max(int(each.queries.max()) for each in groups)
    keys = 1 + max(int(each.keys.max()) for each in groups)
    samples = np.concatenate([each.samples for each in groups]) % len(tensor)
    tensor = tensor[:, :, :queries, :keys].index_select(0, index_on(device, samples))
    parts = []
    for group, part in zip(groups, tensor.split([len(g.samples) for g in groups]), strict=True):
        for dim, positions in ((2, group.queries), (3, group.keys)):
            count = positions.shape[1]
            if part.shape[dim] == 1:
                continue
            # Filling repeats the first position, and any value will do for it.
            if ((positions == np.arange(count)) | (positions == 0)).all():
                part = part.narrow(dim, 0, count)
            else:
                index = index_on(device, positions)[:, None].unsqueeze(5 - dim)
                part = part.take_along_dim(index, dim)
        parts.append(part)
    return parts


@lru_cache(4)
def _triangle(queries: int, keys: int) -> RowMask:
    return np.tri(queries, keys, dtype=bool)


def _on_host(mask: torch.Tensor) -> RowMask:
    found: RowMask = mask.to("cpu", copy=True).numpy()
    return found
