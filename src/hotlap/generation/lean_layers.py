"""Linear layers that read as few bytes for each token as they can without changing it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotlap.generation.hooks import Decoding
from hotlap.generation.screening import Screen, logits_wanted
from hotlap.generation.small_weights import weight_of
from hotlap.generation.wrapping import wrapping
from hotlap.nn.matvec import MOST_ROWS, Matrix
from hotlap.pytorch.calls import SLOT, Forward, set_call

_TYPES = (torch.float32, torch.bfloat16)
# A piece of this many rows stays in the processor's cache while it is compared.
_PIECE = 256
# A pass that leaves too many candidates is wasted. So many more may fail than have succeeded.
_SPARE_FAILURES = 8


@dataclass
class Tally:
    layers: int = 0
    halved: int = 0
    screened: int = 0


class LeanLayers:
    """Of one model, for as long as its weights stay as they are."""

    def __init__(self, model: Any, tally: Tally) -> None:
        output_layer = model.get_output_embeddings()
        self._calls = {
            layer: (_OutputLayer if layer is output_layer else _Layer)(layer, weight, tally)
            for layer in model.modules()
            if (weight := weight_of(layer)) is not None
            and (weight.is_cpu and weight.dtype in _TYPES and weight.numel())
        }
        self._output = self._calls.get(output_layer)

    @contextmanager
    def serving(self, decoding: Decoding) -> Iterator[None]:
        # Another knob, or another thread, may have taken a layer over.
        free = [layer for layer in self._calls if SLOT not in vars(layer)]
        try:
            for layer in free:
                set_call(layer, self._calls[layer])
            if isinstance(self._output, _OutputLayer):
                with self._output.choosing(decoding):
                    yield
            else:
                yield
        finally:
            for layer in free:
                set_call(layer, None)


class _Layer:
    def __init__(self, layer: nn.Module, weight: torch.Tensor, tally: Tally) -> None:
        self._plain, self._tally = layer._call_impl, tally
        self._weight, self._bias = weight, layer._parameters.get("bias")
        self._dtype, self._most_values = weight.dtype, MOST_ROWS * weight.shape[1]
        self._matrix: Matrix | None = None

    def __call__(self, values: torch.Tensor) -> Any:
        return self._multiply(values) if self._suits(values) else self._plain(values)

    def _suits(self, values: torch.Tensor) -> bool:
        return (
            type(values) is torch.Tensor
            and values.dtype is self._dtype
            and values.numel() <= self._most_values
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
            and not torch.compiler.is_compiling()
        )

    def _multiply(self, values: torch.Tensor) -> torch.Tensor:
        if self._matrix is None:  # an encoder's layers seldom get here
            half = _in_bf16_exactly(self._weight)
            self._matrix = Matrix(self._weight if half is None else half, self._bias)
            self._tally.layers += 1
            self._tally.halved += half is not None
        if self._dtype is torch.float32:
            return self._matrix(values)
        return self._matrix(values.float()).to(self._dtype)


class _Choosing(threading.local):
    wanted = 0
    # What the layer gave in the model's present call, while that is being compared.
    given: list[torch.Tensor] | None = None


class _OutputLayer(_Layer):
    def __init__(self, layer: nn.Module, weight: torch.Tensor, tally: Tally) -> None:
        super().__init__(layer, weight, tally)
        self._now, self._credit = _Choosing(), _SPARE_FAILURES
        self._screen: Screen | None = None
        # Whether the model ranks tokens as this layer does. It may add a bias, or mask some.
        self._is_final: bool | None = None

    @contextmanager
    def choosing(self, decoding: Decoding) -> Iterator[None]:
        is_fit = self._dtype is torch.float32 and self._is_final is not False
        wanted = logits_wanted(decoding, len(self._weight)) if is_fit else 0

        def around(forward: Forward, inputs: dict[str, Any]) -> Any:
            if wanted and self._is_final is None:
                return self._compared(forward, inputs)
            self._now.wanted = wanted if self._is_final else 0
            try:
                return forward(**inputs)
            finally:
                self._now.wanted = 0

        with wrapping(decoding.model, around):
            yield

    def __call__(self, values: torch.Tensor) -> Any:
        if self._now.given is not None:
            self._now.given.append((output := self._plain(values)).clone())
            return output
        if self._now.wanted and self._credit > 0 and self._suits(values):
            if self._screen is None:
                typical = values.reshape(-1, values.shape[-1])[-1]
                self._screen = Screen(self._weight, self._bias, typical)
            if (logits := self._screen.logits(values, self._now.wanted)) is not None:
                self._credit, self._tally.screened = self._credit + 1, self._tally.screened + 1
                return logits
            self._credit -= 1
        return super().__call__(values)

    def _compared(self, forward: Forward, inputs: dict[str, Any]) -> Any:
        given = self._now.given = []
        try:
            output = forward(**inputs)
        finally:
            self._now.given = None
        self._is_final = len(given) == 1 and given[0].shape == output.logits.shape
        if self._is_final:
            ranked = output.logits[0, -1][given[0][0, -1].argsort()]
            self._is_final = bool(ranked.isfinite().all() and (ranked.diff() >= 0).all())
        return output


def _in_bf16_exactly(weight: torch.Tensor) -> torch.Tensor | None:
    """As those of a bf16 checkpoint are, when it is loaded in fp32."""
    if weight.dtype is not torch.float32:
        return None
    half = weight.new_empty(weight.shape, dtype=torch.bfloat16)
    for piece, original in zip(half.split(_PIECE), weight.split(_PIECE), strict=True):
        if (piece.copy_(original).float().sub_(original).abs_().amax() != 0).item():
            return None
    return half
