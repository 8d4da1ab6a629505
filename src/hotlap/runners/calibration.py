"""Samples of the training data, for calibrating int8 and for choosing among its forms."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from hotlap.data import batches, sources
from hotlap.engines.int8_search import Outputs, Samples
from hotlap.engines.shapes import Tensors
from hotlap.engines.signature import Signature, WrongCall
from hotlap.errors import HotlapError
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import calling
from hotlap.pytorch.tensors import tensors_in
from hotlap.runners.evaluation import Evaluation, evaluate, paired_error

if TYPE_CHECKING:
    from hotlap.runners.runner import Runner

# A third of them calibrate. Large inputs get fewer samples, as each holds more values.
_MOST_SAMPLES, _FEWEST_SAMPLES = 768, 48
_MOST_VALUES = 768 * 3 * 32 * 32
_VALUES_IN_A_TOKEN = 256
_PIECES = 12


class _Called(BaseException):
    """Ends a step as soon as its call of the model is known."""


def training_samples(runner: "Runner", signature: Signature, whole_batches: bool) -> Samples:
    """The same in every process, so that all of them end with the same file."""
    with seeded(0):
        drawn = _draw(runner, whole_batches)
    pairs = [(batch, inputs) for batch in drawn if (inputs := _inputs(runner, batch, signature))]
    if not pairs:
        raise HotlapError("int8 found no call of the model to calibrate on")
    calibration = pairs[: max(1, len(pairs) // 3)]
    selection = pairs[len(calibration) :] or pairs

    def scored(outputs: Outputs) -> Evaluation | None:
        replies = map(signature.fill_output, outputs)
        source = [batch for batch, _ in selection]
        with calling(
            runner.model, lambda *_, **__: batches.to_device(next(replies), runner.device)
        ):
            return evaluate(runner, most_batches=sys.maxsize, source=source)

    def metric_loss(ours: Outputs, expected: Outputs) -> float | None:
        before, after = scored(expected), scored(ours)
        if not (before and after and before.trained):
            return None
        loss = before.value - after.value
        loss = loss if before.name == "accuracy" else abs(loss)
        return max(0.0, loss - paired_error(after, before)) / max(abs(before.value), 1e-12)

    labels = tensors_in([batches.split(batch)[1] for batch, _ in selection])
    judged_by = [getattr(runner.workload.metric, "__name__", None), *labels]
    return Samples([x for _, x in calibration], [x for _, x in selection], metric_loss, judged_by)


def _draw(runner: "Runner", whole_batches: bool) -> list[Any]:
    source = sources.as_batches(runner.workload.data, shuffle=False)
    drawn: list[Any] = []
    wanted = count = 0
    for batch in sources.for_one_pass(source, mixed=True):
        size = runner.count_samples(batch)
        if not wanted:
            values = sum(
                tensor.numel() * (1 if tensor.is_floating_point() else _VALUES_IN_A_TOKEN)
                for tensor in tensors_in(batches.split(batch)[0])
            )
            wanted = min(max(_MOST_VALUES * size // max(values, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
        # Calibration keeps a batch's activations, so a big batch is taken in pieces.
        divisible = all(tensor.shape[:1] == (size,) for tensor in tensors_in(batch))
        pieces = (
            batches.pieces(batch, wanted // _PIECES) if divisible and not whole_batches else [batch]
        )
        for piece in pieces:
            drawn.append(piece)
            count += runner.count_samples(piece)
            if count >= wanted and len(drawn) >= 3:
                return drawn
    return drawn


def _inputs(runner: "Runner", batch: Any, signature: Signature) -> Tensors:
    found: list[torch.Tensor] = []

    def noting(*args: Any, **kwargs: Any) -> None:
        found.extend(tensor.detach() for tensor in signature.flatten(args, kwargs))
        raise _Called

    with suppress(_Called, WrongCall), calling(runner.model, noting), torch.no_grad():
        runner.infer(runner.transfer(batch))
    return found
