"""A sample whose random draws are made, but whose pixels wait for the rest of their batch."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils.data import get_worker_info

from hotlap.data.fetching.drafts import Draft, Plan, finished


class Pending(torch.Tensor):
    """Code that uses it before it is collated gets it computed on the spot."""

    draft: Draft
    computed: torch.Tensor | None = None

    @staticmethod
    def of(draft: Draft) -> "Pending":
        pending: Pending = without_values(_pending_class(draft.plan.kind), draft.plan)
        pending.draft = draft
        return pending

    def compute(self) -> torch.Tensor:
        return self.draft.tensor()

    def as_subclass(self, cls: Any) -> Any:
        return _computed(self).as_subclass(cls)

    @staticmethod
    def wrap(wrappee: torch.Tensor, like: Any, **kwargs: Any) -> Any:
        """torchvision asks this of an input's class, to make its result."""
        return wrappee.as_subclass(type(_computed(like)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_computed(args), **_computed(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what passes the other by, such as `torch.tensor(sample)`."""
        return func(*_computed(args), **_computed(kwargs or {}))


def without_values(kind: type[Any], plan: Plan, *leading: int) -> Any:
    """A tensor of this class, with the shape and dtype that the plan gives."""
    shape = (*leading, plan.channels, plan.height, plan.width)
    dtype = torch.float32 if plan.arithmetic else torch.uint8
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype)


@cache
def _pending_class(kind: Any) -> type:
    return Pending if kind is torch.Tensor else type("Pending", (Pending, kind), {})


def _computed(found: Any) -> Any:
    if isinstance(found, Pending):
        if found.computed is None:
            found.computed = found.compute()
        return found.computed
    if isinstance(found, dict):
        return {key: _computed(each) for key, each in found.items()}
    if isinstance(found, list | tuple) and not isinstance(found, torch.Size):
        return (list if isinstance(found, list) else tuple)(map(_computed, found))
    return found


def drafts_of(samples: Sequence[Any]) -> list[Draft] | None:
    """None unless they can be finished together."""
    if not all(isinstance(each, Pending) and each.computed is None for each in samples):
        return None
    drafts = [each.draft for each in samples]
    return drafts if all(draft.plan.group == drafts[0].plan.group for draft in drafts) else None


def batch_of(drafts: Sequence[Draft], device: torch.device) -> torch.Tensor:
    """What the default collate function would make of their tensors."""
    return laid_out(finished(drafts, device), drafts[0].plan.layout[1])


def laid_out(batch: torch.Tensor, stacks_channels_last: bool) -> torch.Tensor:
    """As the default collate function does, which in a worker fills a contiguous tensor."""
    if stacks_channels_last and get_worker_info() is None:
        return batch.contiguous(memory_format=torch.channels_last)
    return batch.contiguous()


def stacks_channels_last(sample: torch.Tensor) -> bool:
    if sample.ndim != 3 or sample.is_contiguous():
        return False
    return not torch.stack([sample, sample]).is_contiguous()


def settle(samples: Sequence[Pending]) -> None:
    """Turn them into ordinary tensors, wherever they are held."""
    groups = defaultdict(list)
    for each in samples:
        if each.computed is None:
            groups[each.draft.plan.group].append(each)
    for group in groups.values():
        for each, values in zip(group, finished([each.draft for each in group]), strict=True):
            each.computed = each.draft.tensor(values.clone())
    for each in samples:
        with suppress(RuntimeError):  # something else holds it, and it goes on standing in
            real = _computed(each)
            if not real.requires_grad:
                with torch._C.DisableTorchFunctionSubclass():
                    torch.utils.swap_tensors(each, real.as_subclass(type(real)))
