"""Samples of the training data, for calibrating int8 and for choosing among its forms."""

import sys
from contextlib import suppress
from typing import Any

import torch

from hotlap.data import batches, sources
from hotlap.engines.int8_search import Outputs, Samples
from hotlap.engines.recorded_calls import calibrating, in_pieces, samples_wanted
from hotlap.engines.shapes import Tensors
from hotlap.engines.signature import Flat, WrongCall
from hotlap.errors import HotlapError
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import calling
from hotlap.pytorch.tensors import tensors_in
from hotlap.runners.evaluation import Evaluation, evaluate, paired_error
from hotlap.runners.workload_calls import WorkloadCalls


class _Called(BaseException):
    """Ends a step as soon as its call of the model is known."""


def training_samples(runner: WorkloadCalls, flat: Flat, whole_batches: bool) -> Samples:
    """The same in every process, so that all of them end with the same file."""
    with seeded(0):
        drawn = _draw(runner, whole_batches)
    pairs = [(batch, inputs) for batch in drawn if (inputs := _inputs(runner, batch, flat))]
    if not pairs:
        raise HotlapError("int8 found no call of the model to calibrate on")
    calibration = pairs[: calibrating(pairs)]
    selection = pairs[len(calibration) :] or pairs

    def scored(outputs: Outputs) -> Evaluation | None:
        replies = map(flat.signature.fill_output, outputs)
        source = [batch for batch, _ in selection]
        with calling(
            runner.model, lambda *_, **__: batches.to_device(next(replies), runner.device)
        ):
            return evaluate(runner, most_batches=sys.maxsize, source=source)

    def metric_loss(ours: Outputs, expected: Outputs) -> float | None:
        if flat.model is not runner.model:
            return None
        before, after = scored(expected), scored(ours)
        if not (before and after and before.trained):
            return None
        loss = before.value - after.value
        loss = loss if before.name == "accuracy" else abs(loss)
        return max(0.0, loss - paired_error(after, before)) / max(abs(before.value), 1e-12)

    labels = tensors_in([batches.split(batch)[1] for batch, _ in selection])
    judged_by = [getattr(runner.workload.metric, "__name__", None), *labels]
    return Samples([x for _, x in calibration], [x for _, x in selection], metric_loss, judged_by)


def _draw(runner: WorkloadCalls, whole_batches: bool) -> list[Any]:
    source = sources.as_batches(runner.workload.data, shuffle=False)
    drawn: list[Any] = []
    wanted = count = 0
    for batch in sources.for_one_pass(source, mixed=True):
        size = runner.count_samples(batch)
        wanted = wanted or samples_wanted(batches.split(batch)[0], size)
        for piece in [batch] if whole_batches else in_pieces(batch, size, wanted):
            drawn.append(piece)
            count += runner.count_samples(piece)
            if count >= wanted and len(drawn) >= 3:
                return drawn
    return drawn


def _inputs(runner: WorkloadCalls, batch: Any, flat: Flat) -> Tensors:
    found: list[torch.Tensor] = []

    def noting(*args: Any, **kwargs: Any) -> None:
        found.extend(tensor.detach() for tensor in flat.signature.flatten(args, kwargs))
        raise _Called

    with suppress(_Called, WrongCall), calling(flat.model, noting), torch.no_grad():
        runner.infer(runner.transfer(batch))
    return found
