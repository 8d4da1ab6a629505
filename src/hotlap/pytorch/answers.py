"""What a script takes from a model's output: the classes that it picks, or embeddings."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch.nn import functional as F

from hotlap.pytorch.tensors import named_items, tensors_in

Kind = Literal["class agreement", "cosine"]

_NARROWEST_EMBEDDING = 32
_EMBEDDINGS = re.compile(r"hidden_state$|pooler|embed|feature")
_RANKING = re.compile(r"arg(max|sort)|topk|softmax|cross_?entropy|\.max\((dim|-?1|\w+,)", re.I)


def script_picks_classes() -> bool:
    """A bare matrix may hold class scores or embeddings, and only the script's code tells.

    Agreement of classes is the stricter of the two, so it is assumed if there is no code to read.
    """
    source = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return not source.is_file() or bool(_RANKING.search(source.read_text(errors="replace")))


def kind_of(output: Any, picks_classes: bool) -> Kind | None:
    """None for an output that neither measure suits, such as boxes, images or a regression."""
    if (logits := _named(output, "logits".__eq__)) is not None:
        return "class agreement" if logits.ndim < 4 and logits.shape[-1] > 1 else None
    if _named(output, _EMBEDDINGS.search) is not None:
        return "cosine"
    tensors = list(tensors_in(output))
    if len(tensors) != 1 or tensors[0].ndim != 2 or not tensors[0].is_floating_point():
        return None
    if picks_classes and tensors[0].shape[1] > 1:
        return "class agreement"
    return "cosine" if tensors[0].shape[1] >= _NARROWEST_EMBEDDING else None


def judged_tensor(output: Any, kind: Kind) -> torch.Tensor:
    """The class scores or the embeddings."""
    named = _named(output, _EMBEDDINGS.search if kind == "cosine" else "logits".__eq__)
    return (next(tensors_in(output)) if named is None else named).detach()


def answers_in(output: Any, kind: Kind) -> torch.Tensor:
    """A copy on the CPU."""
    tensor = judged_tensor(output, kind)
    return (tensor if kind == "cosine" else tensor.argmax(-1)).to("cpu", copy=True)


def agreement(found: torch.Tensor, expected: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Of two sets of answers: a score for each sample, which is 1 where they are the same."""
    if found.shape != expected.shape:
        return torch.zeros(len(expected), dtype=torch.float64)
    if kind == "cosine":
        cosines = F.cosine_similarity(found.double(), expected.double(), dim=-1)
        each = cosines.nan_to_num(0).masked_fill((found == expected).all(-1), 1)
    else:
        each = (found == expected).double()
    return each.reshape(len(each), -1).mean(1)


def _named(output: Any, fits: Callable[[str], object]) -> torch.Tensor | None:
    for name, value in (named_items(output) or {}).items():
        if fits(str(name)) and isinstance(value, torch.Tensor) and value.ndim > 1:
            return value
    return None
