"""An inference script's accuracy: by its labels where it has some, else by the baseline's answers.

The baseline records many of its calls, with what came of them. A variant answers the same calls.
"""

import re
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from hotlap.data.tokens import real_positions
from hotlap.engines.recorded_calls import samples_wanted
from hotlap.engines.shelf import digest
from hotlap.pytorch.answers import (
    Kind,
    agreement,
    answers_in,
    kept_neighbours,
    kind_of,
    rank_agreement,
    script_picks_classes,
)
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.tensors import tensors_in
from hotlap.runners.evaluation import Evaluation, accuracy_of
from hotlap.runners.stepper import OutOfSteps
from hotlap.scripts.replay import ModelCall, model_call, replayed
from hotlap.scripts.script_runner import ScriptRunner

_MOST_BYTES, _MOST_SAMPLES = 2**29, 20_000
# A cosine or a score says far more of each sample than a class does.
_MOST_EMBEDDINGS = 256
# With fewer, not even perfect agreement shows much, and the bound on the outputs is the judge.
_FEWEST_SAMPLES = 100
_LABELS = re.compile(r"^(labels?|targets?|y)$")


@dataclass
class ScoredCall:
    call: ModelCall
    kind: Kind
    # The baseline's classes, embeddings or scores.
    answers: torch.Tensor
    labels: torch.Tensor | None
    # How many steps the script had taken by then.
    step: int


def record_calls(script: ScriptRunner, deadline: float) -> list[ScoredCall]:
    """Each different call once. Empty if some output is of a kind that no metric here suits."""
    found: dict[str, ScoredCall] = {}
    picks_classes = script_picks_classes()
    in_hand: deque[Any] = deque(maxlen=1)
    versions: dict[tuple[int, str], object] = {}
    held_bytes = samples = repeats = 0
    is_unfit = has_changed = False

    def on_call(module: nn.Module, args: Any, kwargs: Any, run: Forward) -> Any:
        nonlocal held_bytes, samples, repeats, is_unfit, has_changed
        call, output = model_call(script, module, args, kwargs), run()
        # Variants answer from the first weights, so a script's next checkpoint ends the record.
        now = [p._version for p in module.parameters() if not p.is_inference()]
        place = script.runs, call.path
        has_changed |= versions.setdefault(place, (id(module), now)) != (id(module), now)
        inputs = list(tensors_in((call.args, call.kwargs)))
        key = digest([call.path, *inputs])
        if (kind := kind_of(output, picks_classes)) is None:
            is_unfit = True
        elif key in found or has_changed:
            repeats += 1
        else:
            answers = _answers(call, output, kind)
            labels = _labels(in_hand, answers) if kind == "class agreement" else None
            found[key] = ScoredCall(call, kind, answers, labels, script.finder.steps)
            held_bytes += sum(tensor.nbytes for tensor in (*inputs, answers))
            samples += len(answers)
        return output

    steps = 0
    script.on_call, script.on_batch = on_call, in_hand.append
    try:
        while not (is_unfit or has_changed) and time.monotonic() < deadline:
            has_classes = any(each.kind == "class agreement" for each in found.values())
            most = _MOST_SAMPLES if has_classes else _MOST_EMBEDDINGS
            is_full = held_bytes > _MOST_BYTES or samples >= most
            if is_full or steps == script.length or repeats > len(found) + _FEWEST_SAMPLES:
                break
            script.make_room(1)
            with script.unbroken(), suppress(OutOfSteps):
                script.advance(1)
                steps += 1
    finally:
        script.on_call = script.on_batch = None
    calls = _without_first(list(found.values()))
    return [] if is_unfit or _samples(calls) < _FEWEST_SAMPLES else calls


def baseline_score(calls: Sequence[ScoredCall]) -> Evaluation:
    return _evaluation(calls, [each.answers for each in calls])


def variant_score(script: ScriptRunner, calls: Sequence[ScoredCall]) -> Evaluation:
    roots = dict(script.finder.roots)
    for each in calls:  # the script may come to a model only later
        name = each.call.path.partition(".")[0]
        for _ in range(each.step + 1):
            if name in roots:
                break
            script.advance(1)
            roots = dict(script.finder.roots) | roots
    script.applier.context.ends_preparing = True
    with torch.no_grad():
        answers = [_answers(each.call, replayed(each.call, roots), each.kind) for each in calls]
    return _evaluation(calls, answers)


def _answers(call: ModelCall, output: Any, kind: Kind) -> torch.Tensor:
    real = real_positions((call.args, call.kwargs)) if kind == "cosine" else None
    return answers_in(output, kind, real)


def _evaluation(calls: Sequence[ScoredCall], answers: list[torch.Tensor]) -> Evaluation:
    # With several models each answers the baseline's inputs, so labels would only judge the last.
    paths = list(dict.fromkeys(each.call.path for each in calls))
    labels = [each.labels for each in calls if each.labels is not None]
    if len(paths) == 1 and len(labels) == len(calls):
        where = "of the script's labelled samples"
        if accuracy_of([each.answers for each in calls], labels, where).trained:
            return accuracy_of(answers, labels, where)
    pairs = list(zip(calls, answers, strict=True))
    judged = [_judged([pair for pair in pairs if pair[0].call.path == path]) for path in paths]
    by_path = [scores for scores, _ in judged]
    neighbours = min((share for _, share in judged if share is not None), default=None)
    # What each model loses adds up, as if a sample went through them all.
    fewest = min(map(len, by_path))
    total = 1 - np.sum([1 - _in_groups(each.numpy(), fewest) for each in by_path], axis=0)
    name = " and ".join(dict.fromkeys(each.kind for each in calls))
    where = "of the script's samples, with the baseline's answers as the truth"
    # Scores may keep their order and still cross a threshold.
    is_sole_judge = all(each.kind != "rank agreement" for each in calls)
    weights = np.ones(fewest)
    return Evaluation(
        name, total, weights, len(calls), True, True, where, neighbours, is_sole_judge
    )


def _in_groups(scores: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """The means of `count` groups of neighbours, so that none of the samples is left out."""
    groups = np.arange(len(scores)) * count // len(scores)
    return np.bincount(groups, scores) / np.bincount(groups)


def _judged(pairs: list[tuple[ScoredCall, torch.Tensor]]) -> tuple[torch.Tensor, float | None]:
    """Of one model's calls: a score for each sample, and the share of neighbours that is kept."""
    kinds = {each.kind for each, _ in pairs}
    found, expected = [answers for _, answers in pairs], [each.answers for each, _ in pairs]
    if kinds == {"rank agreement"}:
        return rank_agreement(torch.cat(found), torch.cat(expected)), None
    scores = torch.cat([agreement(answers, each.answers, each.kind) for each, answers in pairs])
    return scores, kept_neighbours(found, expected) if kinds == {"cosine"} else None


def _labels(in_hand: Sequence[Any], classes: torch.Tensor) -> torch.Tensor | None:
    """Whole numbers in the loader's batch, one for each answer. Chance shows if they are not."""
    for batch in in_hand:
        if isinstance(batch, Mapping):
            parts = [value for name, value in batch.items() if _LABELS.match(str(name))]
        else:
            parts = list(batch[1:]) if isinstance(batch, tuple | list) else []
        for part in parts:
            fits = isinstance(part, torch.Tensor) and part.shape == classes.shape
            if fits and not part.is_floating_point():
                return part.to("cpu", torch.int64, copy=True)
    return None


def _without_first(calls: list[ScoredCall]) -> list[ScoredCall]:
    """int8 is fitted to a script's first calls, so leave out as many where there are plenty."""
    if not calls:
        return calls
    first = calls[0]
    fitted = samples_wanted((first.call.args, first.call.kwargs), len(first.answers))
    rest = calls[-(-fitted // len(first.answers)) :]
    return rest if _samples(rest) >= 10 * _FEWEST_SAMPLES else calls


def _samples(calls: Sequence[ScoredCall]) -> int:
    """Of the model that had the fewest."""
    counts: Counter[str] = Counter()
    for each in calls:
        counts[each.call.path] += len(each.answers)
    return min(counts.values(), default=0)
