"""The default loss, and finding the part of an output that holds the predictions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional as F

from hotlap.errors import BadInput
from hotlap.pytorch.tensors import tensors_in


def predictions(output: Any) -> torch.Tensor | None:
    logits = _field(output, "logits")
    return logits if logits is not None else next((t for t in tensors_in(output) if t.ndim), None)


def default_loss(output: Any, target: Any) -> torch.Tensor:
    if (own := _field(output, "loss")) is not None:
        return own
    if isinstance(output, torch.Tensor) and output.ndim == 0:
        return output
    scores = predictions(output)
    if scores is None:
        raise BadInput(
            "the model returns no tensor to train on: give the Workload a loss or a step"
        )
    if target is None:
        # There is nothing to learn, but the backward pass costs what it would with a real loss.
        return scores.square().mean()
    if scores.ndim > 2 and scores.shape[:-1] == target.shape:  # classes last, as for tokens
        return F.cross_entropy(scores.flatten(0, -2), target.flatten())
    return F.cross_entropy(scores, target)


def _field(output: Any, name: str) -> torch.Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, torch.Tensor) else None
