"""Indexing a TensorDataset once for each batch."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from hotlap.data.fetching.pending import laid_out, stacks_channels_last


def subsets_of(dataset: Any) -> tuple[list[Any], Any]:
    """The plain Subsets around a data set, from the outermost, and that data set."""
    subsets = []
    while _fetches_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def holds_tensors(dataset: Any) -> bool:
    inner = subsets_of(dataset)[1]
    return _fetches_as(inner, TensorDataset) and all(map(_is_ordinary, inner.tensors))


def indexed(dataset: Any, indices: Sequence[Any]) -> list[torch.Tensor] | None:
    """What the default collate function makes of these samples, if it can be had at once."""
    if not holds_tensors(dataset):
        return None
    subsets, inner = subsets_of(dataset)
    try:
        for subset in subsets:
            indices = [subset.indices[index] for index in indices]
        if any(getattr(index, "ndim", 0) or type(index) is bool for index in indices):
            return None
        rows = torch.tensor([operator.index(index) for index in indices], device="cpu")
        columns = [each[rows] for each in inner.tensors]
    except (TypeError, IndexError):  # the original knows what to do, or what to say
        return None
    return [
        laid_out(column, stacks_channels_last(each[0]))
        for column, each in zip(columns, inner.tensors, strict=True)
    ]


def _fetches_as(dataset: Any, kind: type) -> bool:
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        and name not in vars(dataset)
        for name in ("__getitem__", "__getitems__")
    )


def _is_ordinary(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
