"""What a script takes from a model's output: the classes that it picks, embeddings, or scores."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch.nn import functional as F

from hotlap.pytorch.places import users_modules
from hotlap.pytorch.tensors import named_items, tensors_in

Kind = Literal["class agreement", "cosine", "rank agreement"]

_NARROWEST_EMBEDDING = 32
_EMBEDDINGS = re.compile(r"hidden_state$|pooler|embed|feature")
# sentence-transformers gives these beside the embeddings of the tokens, and calls logits scores.
_POOLED, _LOGITS = re.compile(r"sentence_embedding$"), re.compile(r"(logits|scores)$")
# Each sample's nearest few must stay among its nearest several, so that near ties don't count.
NEAREST, STILL_NEAR = 5, 10
# Of the spread of all scores. Two that are closer are as good as tied.
_CLEAR_LEAD = 0.1
_MOST_COMPARED = 2048
_PICKING = re.compile(r"argmax|topk|\.max\((dim|axis|-?1|([^()\n]|\([^()\n]*\))+,)", re.IGNORECASE)
# These count only in the script itself. Beside it are a model, whose attention has a softmax, and
# helpers that sort neighbours.
_HINTS = re.compile(r"softmax|cross_?entropy|argsort", re.IGNORECASE)


def script_picks_classes() -> bool:
    """A bare matrix may hold class scores or embeddings, and only the script's code tells.

    Agreement of classes is the stricter of the two, so it is assumed if there is no code to read.
    """
    source = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if not source.is_file() or _HINTS.search(source.read_text(errors="replace")):
        return True
    folder, loaded = source.resolve().parent, (Path(file).resolve() for file in users_modules())
    beside = (file for file in loaded if file.is_relative_to(folder) and file.is_file())
    return any(_PICKING.search(file.read_text(errors="replace")) for file in (source, *beside))


def kind_of(output: Any, picks_classes: bool) -> Kind | None:
    """None for an output that neither measure suits, such as boxes, images or a regression."""
    if (logits := _named(output, _LOGITS.match)) is not None:
        if logits.shape[1:] == (1,):
            return "rank agreement"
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
    tests = (_POOLED.match, _EMBEDDINGS.search) if kind == "cosine" else (_LOGITS.match,)
    named = (each for fits in tests if (each := _named(output, fits)) is not None)
    return next(named, next(tensors_in(output))).detach()


def answers_in(output: Any, kind: Kind, real: torch.Tensor | None = None) -> torch.Tensor:
    """A copy on the CPU. The embeddings of tokens that are not `real` are left as zeros."""
    tensor = judged_tensor(output, kind)
    if kind == "class agreement":
        return tensor.argmax(-1).to("cpu", copy=True)
    if real is None or tensor.ndim != 3 or tensor.shape[:2] != real.shape:
        return tensor.to("cpu", copy=True)
    found = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    found[real.cpu()] = tensor[real.to(tensor.device)].cpu()
    return found


def agreement(found: torch.Tensor, expected: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Of two sets of answers: a score for each sample, which is 1 where they are the same."""
    if found.shape != expected.shape:
        return torch.zeros(len(expected), dtype=torch.float64)
    if kind != "cosine":
        return (found == expected).double().reshape(len(found), -1).mean(1)
    cosines = F.cosine_similarity(found.double(), expected.double(), dim=-1).nan_to_num(0)
    each = cosines.masked_fill((found == expected).all(-1), 1).reshape(len(found), -1)
    counted = ((found != 0) | (expected != 0)).any(-1).reshape(len(found), -1)
    return 1 - ((1 - each) * counted).sum(1) / counted.sum(1).clamp(min=1)


def rank_agreement(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each score: the share of those clearly above or below it that are so still."""
    ours, theirs = (each.double().flatten() for each in (found, expected))
    leads = theirs[:, None] - theirs
    is_clear = leads.abs() > _CLEAR_LEAD * theirs.std()
    is_lost = is_clear & ~(leads * (ours[:, None] - ours) > 0)
    return 1 - is_lost.sum(1).double() / is_clear.sum(1).clamp(min=1)


def kept_neighbours(
    found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> float | None:
    """Of the embeddings of several calls: the share of nearest neighbours that stay near.

    Vectors that all point much the same way have a high cosine, whatever became of their order.
    """
    vectors = [[_one_for_each_sample(each) for each in calls] for calls in (found, expected)]
    if len({each.shape[1] for some in vectors for each in some}) > 1:
        return None
    ours, theirs = (F.normalize(torch.cat(some)[:_MOST_COMPARED]) for some in vectors)
    if len(ours) != len(theirs) or len(ours) <= 2 * STILL_NEAR:
        return None
    ours, theirs = ((each @ each.T).fill_diagonal_(-2) for each in (ours, theirs))
    least = ours.topk(STILL_NEAR).values[:, -1:] - 1e-9  # equal samples are equally near
    return float((ours.gather(1, theirs.topk(NEAREST).indices) >= least).double().mean())


def _one_for_each_sample(embeddings: torch.Tensor) -> torch.Tensor:
    """The sum over the tokens of a text, or over the pixels of a feature map."""
    embeddings = embeddings.double()
    if embeddings.ndim > 3:
        return embeddings.flatten(2).sum(2)
    return embeddings.sum(1) if embeddings.ndim == 3 else embeddings


def _named(output: Any, fits: Callable[[str], object]) -> torch.Tensor | None:
    for name, value in (named_items(output) or {}).items():
        if fits(str(name)) and isinstance(value, torch.Tensor) and value.ndim > 1:
            return value
    return None
