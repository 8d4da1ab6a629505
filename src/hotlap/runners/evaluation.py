"""The held-out metric, sample by sample."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotlap.data import batches, sources
from hotlap.errors import Rejected
from hotlap.machine.flags import seeded
from hotlap.pytorch.answers import NEAREST, STILL_NEAR
from hotlap.pytorch.calls import evaluating
from hotlap.results.training import Score
from hotlap.runners.objective import predictions
from hotlap.runners.workload_calls import WorkloadCalls

# After this long, an evaluation that shows no learning is not worth finishing.
_UNTRAINED_SECONDS = 1.0
_IGNORED_CLASS = -100
# A loss within the tolerance is accepted only if one this much beyond it is ruled out.
_WIDE_MARGIN = 0.02


class Undecided(Rejected):
    """There are too few samples to tell whether a setting loses more than it may."""


@dataclass(frozen=True)
class Evaluation:
    name: str
    scores: NDArray[np.float64]  # one for each sample, in an order that is the same each time
    weights: NDArray[np.float64]  # each sample's number of predictions, such as tokens
    batches: int
    complete: bool
    trained: bool
    samples: str = "held-out samples"
    # Of embeddings: the share of each sample's nearest neighbours that are still near it.
    neighbours: float | None = None
    # It sees all that matters of the outputs, so these need only a loose bound of their own.
    is_sole_judge: bool = True

    @property
    def value(self) -> float:
        return float(np.average(self.scores, weights=self.weights))

    def joined(self, others: Sequence["Evaluation"]) -> "Evaluation":
        scores, weights = zip(*((e.scores, e.weights) for e in (self, *others)), strict=True)
        return replace(self, scores=np.concatenate(scores), weights=np.concatenate(weights))

    def score(self) -> Score:
        error = 1.96 * float(np.std(self.scores)) / math.sqrt(len(self.scores))
        return Score(name=self.name, value=self.value, error=error, samples=len(self.scores))


def evaluate(
    runner: WorkloadCalls,
    *,
    most_batches: int | None = None,
    seconds: float = math.inf,
    piece_size: int | None = None,
    source: Iterable[Any] | None = None,
) -> Evaluation | None:
    """None if the workload has no held-out data, no labels, or no metric that suits them.

    `piece_size` cuts the batches down, for variants that are prepared for one batch size.
    `source` is the part of the held-out data to score, if not all of it.
    """
    workload = runner.workload
    if workload.val_data is None or workload.step:
        return None
    scored: list[tuple[torch.Tensor, torch.Tensor]] = []
    classes: Counter[int] = Counter()
    start, next_look, count, complete = time.monotonic(), _UNTRAINED_SECONDS, 0, True
    with seeded(0), evaluating(runner.model), torch.inference_mode():
        for batch in itertools.islice(
            _held_out(runner) if source is None else source, most_batches
        ):
            elapsed = time.monotonic() - start
            if scored and most_batches is None:
                # It goes through all the scores, so not at every batch.
                is_due = elapsed > next_look
                next_look += _UNTRAINED_SECONDS * is_due
                if elapsed > seconds or (is_due and not _beats_chance(scored, classes)):
                    complete = False
                    break
            count += 1
            for piece in batches.pieces(batch, piece_size) if piece_size else [batch]:
                output, target = _forward(runner, piece, piece_size)
                if workload.metric:
                    scored.append(_own_metric(workload.metric(output, target), piece))
                elif (accuracy := _accuracy(output, target, classes)) is not None:
                    scored.append(accuracy)
                else:
                    return None
    if not scored:
        return None
    scores, weights = (torch.cat(column).numpy() for column in zip(*scored, strict=True))
    name = "metric" if workload.metric else "accuracy"
    return Evaluation(name, scores, weights, count, complete, _beats_chance(scored, classes))


def accuracy_of(
    guesses: Sequence[torch.Tensor], labels: Sequence[torch.Tensor], samples: str
) -> Evaluation:
    """From the classes that were predicted for each batch."""
    classes: Counter[int] = Counter()
    scored = [_right(*pair, classes) for pair in zip(guesses, labels, strict=True)]
    scores, weights = (torch.cat(column).numpy() for column in zip(*scored, strict=True))
    trained = bool(classes) and _beats_chance(scored, classes)
    return Evaluation("accuracy", scores, weights, len(scored), True, trained, samples)


def check_metric(
    ours: Evaluation, baseline: Evaluation, tolerance: float, approximate: bool = True
) -> str:
    """The metric, paired by sample. A recipe that is not `approximate` has passed a check of its
    outputs that is far stricter, so it needs no proof here."""
    if ours.scores.shape != baseline.scores.shape:
        raise Rejected("the held-out data gave other samples than it did for the baseline")
    change, scale = ours.value - baseline.value, max(abs(baseline.value), 1e-12)
    margin, count = 1.96 * paired_error(ours, baseline), len(ours.scores)
    if np.isin([ours.scores, baseline.scores], (0, 1)).all():
        # Answers that never differ among few samples may still differ (Agresti and Min, 2005).
        margin = math.hypot(margin, 1.96 / (count + 2))
    summary = (
        f"{ours.name} {ours.value:.4f} against {baseline.value:.4f} "
        f"({change:+.4f} ± {margin:.4f} on {count:,} {ours.samples})"
    )
    # Which way is better is not known for the user's own metric.
    loss, doubt = (abs(change) if ours.name == "metric" else -change) / scale, margin / scale
    if not loss <= max(tolerance, doubt):
        raise Rejected(f"{summary} is off by {loss:.2%}, and --tolerance is {tolerance:.2%}")
    if ours.neighbours is not None:
        summary += (
            f"; {ours.neighbours:.1%} of the {NEAREST} nearest neighbours stay among the nearest "
            f"{STILL_NEAR}"
        )
        if approximate and not ours.neighbours >= 1 - tolerance:
            raise Rejected(f"{summary}, and --tolerance is {tolerance:.2%}")
    most = max(tolerance + _WIDE_MARGIN, 2 * tolerance)
    if approximate and (loss > tolerance or loss + doubt > most):
        raise Undecided(
            f"undecided: {summary} may be no loss at all, or one of {loss + doubt:.2%}, and "
            f"--tolerance is {tolerance:.2%}. More samples would tell"
        )
    return summary


def paired_error(ours: Evaluation, baseline: Evaluation) -> float:
    """The standard error of the difference between the two."""
    return float(np.std(ours.scores - baseline.scores)) / math.sqrt(len(ours.scores))


def _held_out(runner: WorkloadCalls) -> Iterator[Any]:
    source = sources.as_batches(runner.workload.val_data, shuffle=False)
    # Scoring may stop part of the way through. The user's own metric may depend on the batches.
    return iter(sources.for_one_pass(source, mixed=not runner.workload.metric))


def _forward(runner: WorkloadCalls, batch: Any, size: int | None) -> tuple[Any, Any]:
    count = batches.count_samples(batch)
    if size in (None, count):
        return runner.forward(runner.transfer(batch))
    # Filled up, since a short batch would make the variant compile again.
    output, target = runner.forward(runner.transfer(batches.repeated(batch, size or count)))
    return next(batches.pieces(output, count)), next(batches.pieces(target, count))


def _own_metric(value: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    count = batches.count_samples(batch)
    scores = torch.as_tensor(value).cpu().double()
    if scores.shape != (count,):
        scores = scores.mean().expand(count)
    return scores, torch.ones(count, dtype=torch.float64)


def _accuracy(
    output: Any, target: Any, classes: Counter[int]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    scores = predictions(output)
    if scores is None or not isinstance(target, torch.Tensor) or target.is_floating_point():
        return None
    if scores.ndim != target.ndim + 1 or not target.ndim:
        return None
    class_dim = -1 if scores.shape[:-1] == target.shape else 1
    guesses, target = scores.argmax(class_dim).cpu(), target.cpu()
    if guesses.shape != target.shape or scores.shape[class_dim] < 2:
        return None
    return _right(guesses, target, classes)


def _right(
    guesses: torch.Tensor, target: torch.Tensor, classes: Counter[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each sample, the share of its predictions that is right, and their number."""
    counted = target != _IGNORED_CLASS
    labels, counts = target[counted].unique(return_counts=True)
    classes.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
    right, total = (t.reshape(len(t), -1).sum(1).double() for t in (guesses == target, counted))
    return right / total.clamp(min=1), total


def _beats_chance(scored: list[tuple[torch.Tensor, torch.Tensor]], classes: Counter[int]) -> bool:
    """Whether accuracy is clearly above guessing. A user's own metric is taken on trust."""
    if not classes:
        return True
    total = classes.total()
    accuracy = sum(float(scores @ weights) for scores, weights in scored) / total
    chance = max(classes.values()) / total
    samples = sum(len(scores) for scores, _ in scored)
    return accuracy > 0.99 or accuracy > chance + 3 * math.sqrt(chance * (1 - chance) / samples)
