"""The samples that calibrate int8: how many, and a script's own calls as their source."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hotlap.data import batches
from hotlap.engines import shelf
from hotlap.engines.int8_search import Outputs, Samples
from hotlap.engines.onnx_files import new_folder
from hotlap.engines.shapes import Tensors
from hotlap.engines.signature import Signature
from hotlap.engines.spot_checks import are_alike
from hotlap.pytorch.answers import (
    agreement,
    answers_in,
    judged_tensor,
    kind_of,
    script_picks_classes,
)
from hotlap.pytorch.tensors import snapshot, tensors_in

# A third of them calibrate. Large inputs get fewer samples, as each holds more values.
_MOST_SAMPLES, _FEWEST_SAMPLES = 768, 48
_MOST_VALUES = 768 * 3 * 32 * 32
_VALUES_IN_A_TOKEN = 256
_PIECES = 12
_FILE = "calls.pt"


def samples_wanted(inputs: Any, size: int) -> int:
    """`inputs` are those of `size` samples."""
    values = sum(
        tensor.numel() * (1 if tensor.is_floating_point() else _VALUES_IN_A_TOKEN)
        for tensor in tensors_in(inputs)
    )
    return min(max(_MOST_VALUES * size // max(values, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)


def in_pieces(batch: Any, size: int, wanted: int) -> list[Any]:
    """Calibration keeps a batch's activations, so a big batch is taken in pieces."""
    divisible = all(tensor.shape[:1] == (size,) for tensor in tensors_in(batch))
    return list(batches.pieces(batch, wanted // _PIECES)) if divisible else [batch]


def calibrating(drawn: Sequence[object]) -> int:
    """How many of these calibrate. The others choose among the int8 forms."""
    return max(1, len(drawn) // 3)


class RecordedCalls:
    """A model's first calls. They are kept in `folder` for the other processes of the run, and on
    the shelf for the real run, which so gets the very int8 model that was checked."""

    def __init__(self, folder: Path, tolerance: float, is_real: bool) -> None:
        self.tolerance = tolerance
        self._folder, self._is_real = folder / "calls", is_real
        self._key = f"calls of {folder.name} in {Path(sys.argv[0]).resolve()}"
        self._calls: list[list[torch.Tensor]] = []

    def add(self, tensors: Tensors, is_last: bool) -> bool:
        """Returns whether there are enough."""
        if not self._calls and self._load(tensors):
            return True
        with torch.inference_mode(False):
            self._calls.append(snapshot(list(tensors)))
        if not is_last and sum(map(_size, self._calls)) < self._wanted():
            return False
        shelf.forget(self._key)
        shelf.provide(self._folder, lambda: self._key, self._save)
        return True

    def first(self, device: torch.device) -> Tensors:
        return [tensor.to(device) for tensor in self._calls[0]]

    def samples(self, signature: Signature, whole_batches: bool, device: torch.device) -> Samples:
        drawn: list[Tensors] = []
        count, wanted = 0, self._wanted()
        for call in self._calls:
            for piece in [call] if whole_batches else in_pieces(call, _size(call), wanted):
                if count < wanted:
                    drawn.append([tensor.to(device) for tensor in piece])
                count += _size(piece)
        first = calibrating(drawn)
        loss = partial(_metric_loss, signature)
        return Samples(drawn[:first], drawn[first:] or drawn, loss, [script_picks_classes()])

    def _wanted(self) -> int:
        return samples_wanted(self._calls[0], _size(self._calls[0]))

    def _save(self, folder: Path) -> None:
        torch.save((self._calls, self.tolerance), folder / _FILE)

    def _load(self, first: Tensors) -> bool:
        if self._folder.exists():
            self._calls, self.tolerance = torch.load(self._folder / _FILE, weights_only=True)
        elif self._is_real:
            with new_folder(self._folder.with_name("earlier-calls")) as earlier:
                if shelf.take(self._key, earlier):
                    calls, tolerance = torch.load(earlier / _FILE, weights_only=True)
                    if are_alike(first, calls):
                        self._calls, self.tolerance = calls, tolerance
                    (earlier / _FILE).unlink()
        return bool(self._calls)


def _size(call: Tensors) -> int:
    return max(1, next((len(tensor) for tensor in call if tensor.ndim), 1))


def _metric_loss(signature: Signature, ours: Outputs, expected: Outputs) -> float | None:
    """There are no labels here. For class scores, this is the accuracy that would be lost if their
    probabilities were right, so that a changed answer between two close ones costs little."""
    pairs = [tuple(map(signature.fill_output, pair)) for pair in zip(ours, expected, strict=True)]
    kind = kind_of(pairs[0][1], script_picks_classes())
    if kind is None or kind == "rank agreement":  # the bound on the outputs holds for such scores
        return None
    kept, most = [], []
    for found, wanted in pairs:
        answers = answers_in(found, kind)
        if kind == "cosine":
            kept.append(agreement(answers, answers_in(wanted, kind), kind))
            most.append(torch.ones(len(answers)))
        else:
            odds = judged_tensor(wanted, kind).double().softmax(-1)
            kept.append(odds.gather(-1, answers[..., None]).flatten())
            most.append(odds.amax(-1).flatten())
    return 1 - float(torch.cat(kept).sum() / torch.cat(most).sum())
